//! How NCCL connects ranks that share a GPU.

use std::fmt;
use std::str::FromStr;

use ebbtide::cuda::{self, Library};

use crate::Error;

/// The first NCCL with `NCCL_MULTI_RANK_GPU_ENABLE`.
const FIRST_WITH_P2P: [u32; 3] = [2, 30, 3];

/// How NCCL connects ranks that share a GPU. Between separate GPUs it chooses for itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// P2P where NCCL allows it, and sockets otherwise.
    #[default]
    Auto,
    /// Each rank writes into its peers' memory, as between the GPUs of a node. It needs NCCL
    /// 2.30.3 or later.
    P2p,
    /// Loopback sockets, as between nodes.
    Sockets,
}

const NAMES: [(Transport, &str); 3] =
    [(Transport::Auto, "auto"), (Transport::P2p, "p2p"), (Transport::Sockets, "sockets")];

impl Transport {
    /// What this comes to with the NCCL at hand; never `Auto`.
    pub(crate) fn settle(self) -> Result<Self, Error> {
        let nccl = cuda::load(Library::Nccl)?;
        let disabled = std::env::var("NCCL_P2P_DISABLE").is_ok_and(|value| value.trim() == "1");
        self.given(obstacle_to_p2p(&nccl.version, disabled))
    }

    fn given(self, obstacle: Option<String>) -> Result<Self, Error> {
        match (self, obstacle) {
            (Self::P2p, Some(obstacle)) => Err(Error::Usage(format!(
                "--transport p2p cannot be used: {obstacle}. Or pass --transport sockets"
            ))),
            (Self::Auto | Self::P2p, None) => Ok(Self::P2p),
            _ => Ok(Self::Sockets),
        }
    }
}

fn obstacle_to_p2p(version: &str, disabled: bool) -> Option<String> {
    let numbers: Vec<u32> = version.split('.').map_while(|part| part.parse().ok()).collect();
    if numbers[..] < FIRST_WITH_P2P[..] {
        let [major, minor, patch] = FIRST_WITH_P2P;
        return Some(format!(
            "it needs NCCL {major}.{minor}.{patch} or later, and this is {version}; name a newer \
             one's folder in EBBTIDE_LIBRARY_PATH"
        ));
    }
    disabled.then(|| "NCCL_P2P_DISABLE turns it off; unset that".into())
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(NAMES[*self as usize].1)
    }
}

impl FromStr for Transport {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let known = NAMES.iter().find(|(_, name)| name.eq_ignore_ascii_case(text.trim()));
        known.map(|&(transport, _)| transport).ok_or_else(|| {
            Error::Usage(format!("unknown transport {text:?}; use auto, p2p or sockets"))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::Transport::{Auto, P2p, Sockets};
    use super::*;

    #[test]
    fn auto_takes_p2p_from_the_first_nccl_that_has_it() {
        let auto = |version| Auto.given(obstacle_to_p2p(version, false)).unwrap();
        assert_eq!(["2.9.9", "2.29.7", "2.30.2", "unknown"].map(auto), [Sockets; 4]);
        assert_eq!(["2.30.3", "2.30.10", "2.31.0", "3.0.0"].map(auto), [P2p; 4]);
        assert_eq!(Auto.given(obstacle_to_p2p("2.30.7", true)).unwrap(), Sockets);
    }

    #[test]
    fn a_choice_is_kept_or_refused_and_never_replaced() {
        assert_eq!(Sockets.given(None).unwrap(), Sockets);
        for (version, disabled, cause) in [
            ("2.28.3", false, "2.30.3 or later, and this is 2.28.3"),
            ("2.30.7", true, "NCCL_P2P_DISABLE"),
        ] {
            let error = P2p.given(obstacle_to_p2p(version, disabled)).unwrap_err();
            assert!(error.is_usage() && error.to_string().contains(cause), "{error}");
        }
    }
}
