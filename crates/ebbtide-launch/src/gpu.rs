//! Which GPU each rank takes.
//!
//! Counting GPUs cannot tell eight ranks that see one GPU each from eight that see the same one,
//! so each rank chooses first and the ranks then compare the GPUs' own ids.

use ebbtide::cudarc::driver::result::device;

use crate::Error;
use crate::exchange::{Exchange, gather};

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
