//! Imitations of other systems' rules for when a collective's buffer may be reused. They run on
//! ebbtide's allocator, so that the rule is the only difference.

use ebbtide::{Buffer, Communicator, Reduce::Sum, Runtime, Stream};

use super::Strategy;
use crate::Result;
use crate::network::{Network, Piece};
use crate::values::Float;

/// A registry keeps each buffer until a wait names it. The program waits on an alias, which
/// orders the streams but matches no entry.
pub(super) struct LeakyInplace<T: Float> {
    comm: Communicator,
    registry: Vec<Buffer<T>>,
}

impl<T: Float> LeakyInplace<T> {
    pub fn new(comm: Communicator) -> Self {
        Self { comm, registry: Vec::new() }
    }
}

impl<T: Float> Strategy<T> for LeakyInplace<T> {
    fn sublayer(&mut self, network: &mut Network<'_, T>, piece: Piece) -> Result<()> {
        let partial = network.partial_sum(&piece)?;
        let sum = self.comm.all_reduce(network.stream, partial, Sum)?.wait(network.stream)?;
        network.add_norm(&piece, &sum)?;
        self.registry.push(sum);
        Ok(())
    }
}

/// A buffer used on another stream returns only when the host sees that use finish.
///
/// ebbtide would notice that the compute stream has waited for the communicator's, so the use is
/// recorded on a shadow stream that follows each all-reduce and that nobody waits for.
pub(super) struct RecordStream {
    comm: Communicator,
    shadow: Stream,
}

impl RecordStream {
    pub fn new(comm: Communicator, runtime: &Runtime) -> Result<Self> {
        let shadow = runtime.stream()?;
        shadow.set_name("all-reduce (record_stream)");
        runtime.set_pending_budget(None);
        Ok(Self { comm, shadow })
    }
}

impl Drop for RecordStream {
    fn drop(&mut self) {
        let runtime = self.shadow.runtime();
        runtime.set_pending_budget(runtime.settings().pending_budget());
    }
}

impl<T: Float> Strategy<T> for RecordStream {
    fn sublayer(&mut self, network: &mut Network<'_, T>, piece: Piece) -> Result<()> {
        let partial = network.partial_sum(&piece)?;
        let reducing = self.comm.all_reduce(network.stream, partial, Sum)?;
        self.shadow.wait(&reducing.fence())?;
        let sum = reducing.wait(network.stream)?;
        network.add_norm(&piece, &sum)?;
        sum.record_stream(&self.shadow)?;
        Ok(())
    }
}

/// The work handle keeps the buffer alive until it is waited for. A loop that waits for every
/// handle, on the allocating stream, needs no more memory than ours.
pub(super) struct HoldUntilWait(pub Communicator);

impl<T: Float> Strategy<T> for HoldUntilWait {
    fn sublayer(&mut self, network: &mut Network<'_, T>, piece: Piece) -> Result<()> {
        let mut held = network.partial_sum(&piece)?;
        let work = self.0.all_reduce(network.stream, &mut held, Sum)?;
        work.wait(network.stream)?;
        network.add_norm(&piece, &held)
    }
}
