//! The variables that NCCL must find in a rank's process.
//!
//! They are set as the process starts. Changing the environment in place would race with any
//! other thread.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::{Error, Transport, processes};

/// A variable and its value, or `None` to unset it.
type Change = (&'static str, Option<OsString>);

/// Gives `command` the variables of `rank`. `sharing` is `None` if each rank has its own GPU.
pub(crate) fn prepare(command: &mut Command, sharing: Option<Transport>, rank: usize) {
    for (name, value) in changes(sharing, rank, |name| std::env::var_os(name)) {
        match value {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
}

/// Starts this program again, in the same process, unless it has those variables already.
pub(crate) fn restart_to_share(transport: Transport, rank: usize) -> Result<(), Error> {
    if changes(Some(transport), rank, |name| std::env::var_os(name)).is_empty() {
        return Ok(());
    }
    let mut command = processes::same_command()?;
    prepare(&mut command, Some(transport), rank);
    Err(Error::Start(command.exec()))
}

fn changes(
    sharing: Option<Transport>,
    rank: usize,
    present: impl Fn(&str) -> Option<OsString>,
) -> Vec<Change> {
    let set = |name, value: &str| (name, Some(value.into()));
    let default = |name, value: &str| (name, present(name).or_else(|| Some(value.into())));
    // In a capture NCCL would register the buffers' pages, which the allocator moves and releases.
    let mut wanted: Vec<Change> = vec![default("NCCL_GRAPH_REGISTER", "0")];
    if let Some(transport) = sharing {
        wanted.extend([default("NCCL_SOCKET_IFNAME", "lo"), default("NCCL_IB_DISABLE", "1")]);
        match transport {
            Transport::P2p => wanted.extend([
                set("NCCL_MULTI_RANK_GPU_ENABLE", "1"),
                ("NCCL_HOSTID", None),
                // Clusters often export 1, and NCCL then refuses to start on a shared GPU.
                set("NCCL_NVLS_ENABLE", "0"),
            ]),
            // NCCL takes each rank for a node of its own, and so never compares their GPUs.
            _ => wanted.push(set("NCCL_HOSTID", &format!("ebbtide-rank-{rank}"))),
        }
    }
    wanted.retain(|(name, value)| present(name) != *value);
    wanted
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    /// The variables that rank 1 ends up with, without their `NCCL_`.
    fn of_a_rank(sharing: Option<Transport>, given: &[(&'static str, &str)]) -> String {
        let mut all: BTreeMap<_, Option<OsString>> =
            given.iter().map(|&(name, value)| (name, Some(value.into()))).collect();
        all.extend(changes(sharing, 1, |name| all.get(name)?.clone()));
        let again = changes(sharing, 1, |name| all.get(name)?.clone());
        assert_eq!(again, [], "a rank would restart for ever");
        let shown = all.iter().filter_map(|(name, value)| {
            Some(format!("{}={}", name.strip_prefix("NCCL_")?, value.as_ref()?.display()))
        });
        shown.collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn graph_registration_is_off_unless_the_operator_chose() {
        assert_eq!(of_a_rank(None, &[]), "GRAPH_REGISTER=0");
        assert_eq!(of_a_rank(None, &[("NCCL_GRAPH_REGISTER", "1")]), "GRAPH_REGISTER=1");
    }

    #[test]
    fn p2p_ranks_are_one_node_whatever_was_inherited() {
        let inherited = [("NCCL_HOSTID", "a"), ("NCCL_MULTI_RANK_GPU_ENABLE", "0")];
        assert_eq!(
            of_a_rank(Some(Transport::P2p), &inherited),
            "GRAPH_REGISTER=0 IB_DISABLE=1 MULTI_RANK_GPU_ENABLE=1 NVLS_ENABLE=0 SOCKET_IFNAME=lo"
        );
    }

    #[test]
    fn socket_ranks_are_a_node_each_and_keep_a_chosen_interface() {
        let inherited = [("NCCL_HOSTID", "a"), ("NCCL_SOCKET_IFNAME", "eth0")];
        assert_eq!(
            of_a_rank(Some(Transport::Sockets), &inherited),
            "GRAPH_REGISTER=0 HOSTID=ebbtide-rank-1 IB_DISABLE=1 SOCKET_IFNAME=eth0"
        );
    }
}
