//! Which GPU each rank takes.
//!
//! Counting GPUs cannot tell eight ranks that see one GPU each from eight that see the same one,
//! so each rank chooses first and the ranks then compare the GPUs' own ids.

use std::os::unix::process::CommandExt;
use std::process::Command;

use ebbtide::cudarc::driver::result::device;

use crate::exchange::{Exchange, gather};
use crate::{Error, processes};

/// Picks a GPU by local rank.
pub(crate) fn choose(
    exchange: &dyn Exchange,
    local_rank: usize,
    share: bool,
    patience: std::time::Duration,
) -> Result<usize, Error> {
    let visible = ebbtide::cuda::device_count()?;
    let ordinal = local_rank.checked_rem(visible).ok_or_else(none_visible)?;
    let uuid = device::get(ordinal as i32)
        .and_then(device::get_uuid)
        .map_err(|error| Error::Usage(format!("cannot identify GPU {ordinal}: {error}")))?;
    let ids = gather(exchange, &uuid.bytes, patience)?;
    if !share {
        refuse_sharing(&ids, visible)?;
    }
    Ok(ordinal)
}

pub(crate) fn none_visible() -> Error {
    Error::Usage("no GPU is visible; check CUDA_VISIBLE_DEVICES, or use the host backend".into())
}

/// `ids` holds each rank's GPU.
pub(crate) fn refuse_sharing<T: PartialEq>(ids: &[T], visible: usize) -> Result<(), Error> {
    for (second, id) in ids.iter().enumerate() {
        if let Some(first) = ids[..second].iter().position(|other| other == id) {
            return Err(Error::Usage(format!(
                "ranks {first} and {second} of {} would use the same GPU ({visible} visible); \
                 start fewer ranks on each node, or pass --share-gpu",
                ids.len()
            )));
        }
    }
    Ok(())
}

/// Makes NCCL take this rank for a node of its own, the only way that it accepts two on a GPU.
pub(crate) fn pose_as_own_node(command: &mut Command, rank: usize) {
    command.env("NCCL_HOSTID", host_id(rank));
    for (name, value) in [("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_IB_DISABLE", "1")] {
        if std::env::var_os(name).is_none() {
            command.env(name, value);
        }
    }
}

/// Starts this program again, in the same process, with NCCL's variables set. Changing the
/// environment in place would race with any other thread.
pub(crate) fn restart_as_own_node(rank: usize) -> Result<(), Error> {
    if std::env::var("NCCL_HOSTID").is_ok_and(|id| id == host_id(rank)) {
        return Ok(());
    }
    let mut command = processes::same_command()?;
    pose_as_own_node(&mut command, rank);
    Err(Error::Start(command.exec()))
}

fn host_id(rank: usize) -> String {
    format!("ebbtide-rank-{rank}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_visible_gpu_for_each_process_is_accepted() {
        assert!(refuse_sharing(&["a", "b", "c"], 1).is_ok());
    }

    #[test]
    fn more_ranks_than_gpus_names_the_ranks_and_the_cure() {
        let message = refuse_sharing(&["a", "b", "a"], 2).unwrap_err().to_string();
        assert!(message.contains("ranks 0 and 2 of 3") && message.contains("--share-gpu"));
    }
}
