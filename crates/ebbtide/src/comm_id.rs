//! The name under which ranks find each other.

use std::fmt;

/// What ranks share in order to join one communicator. One rank makes it and sends it to the rest.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct CommId([u8; 128]);

impl CommId {
    /// An id that another rank made. On CUDA these are the bytes of an `ncclUniqueId`.
    ///
    /// Ranks tell each other of failures only if the id came from [`CommId::new`].
    pub fn from_bytes(bytes: [u8; 128]) -> Self {
        Self(bytes)
    }

    /// The bytes to send to other ranks.
    pub fn to_bytes(self) -> [u8; 128] {
        self.0
    }
}

impl fmt::Debug for CommId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CommId").finish_non_exhaustive()
    }
}
