//! How the ranks of a host communicator reach each other.

use std::io;
use std::time::Duration;

/// Carries messages between the ranks of a communicator on the host backend.
///
/// ebbtide builds every collective from these calls, so an implementation only moves bytes.
/// Messages from one rank to another on one channel arrive whole and in order, and channels do
/// not hold each other up. A rank never sends to itself.
///
/// No method may wait for a peer longer than its `timeout`, which is a few milliseconds: that
/// is how an abort gets through. Methods are called from several threads, but never two at once
/// for the same channel. An error fails the communicator for good.
///
/// Over MPI, a channel is a tag, `send` is `MPI_Isend`, `delivered` is `MPI_Test`, and `receive`
/// is `MPI_Improbe` followed by `MPI_Mrecv`.
pub trait Transport: Send + Sync {
    /// This end's rank, below [`world`](Self::world).
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn world(&self) -> usize;

    /// Starts sending `message`, and returns without waiting for the receiver.
    ///
    /// A message is at most 2 MiB, and `channel` is at most 32,767.
    fn send(&self, to: usize, channel: u16, message: Vec<u8>) -> io::Result<()>;

    /// Whether everything sent to `to` on `channel` will arrive with no further call on this
    /// end. It is called until it says so, at the end of each group of operations.
    fn delivered(&self, to: usize, channel: u16, timeout: Duration) -> io::Result<bool>;

    /// The next message from `from` on `channel`, or `None` if none came in time.
    fn receive(&self, from: usize, channel: u16, timeout: Duration) -> io::Result<Option<Vec<u8>>>;

    /// This rank will not use `channel` again. A transport that can should then fail the peers
    /// that still wait for this rank there, which spares them their deadline. It must not block,
    /// and may be called during any other method.
    fn hang_up(&self, channel: u16) {
        let _ = channel;
    }
}
