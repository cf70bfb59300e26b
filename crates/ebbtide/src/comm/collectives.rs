//! The collectives, sends and receives.
//!
//! The operand that a call writes is given by value, as a buffer or as an exclusive borrow of one,
//! and comes back from the [`InFlight`]. That is why it cannot be used too early.

use super::{Communicator, Group, InFlight};
use crate::backend::Operation;
use crate::{DType, Readable, Reduce, Result, Stream, Writable};

impl Communicator {
    /// Combines every rank's `data`, in place.
    ///
    /// Pass `&mut buffer` to keep the buffer if the call is refused. Either way it cannot be used
    /// before the wait:
    ///
    /// ```compile_fail,E0382
    /// # use ebbtide::*;
    /// # fn f(comm: Communicator, stream: Stream, y: Buffer<f32>) -> Result<()> {
    /// let reducing = comm.all_reduce(&stream, y, Reduce::Sum)?;
    /// stream.read(&y)?;
    /// reducing.wait(&stream)?;
    /// # Ok(()) }
    /// ```
    ///
    /// ```compile_fail,E0502
    /// # use ebbtide::*;
    /// # fn f(comm: Communicator, stream: Stream, mut y: Buffer<f32>) -> Result<()> {
    /// let reducing = comm.all_reduce(&stream, y.slice_mut(..8)?, Reduce::Sum)?;
    /// stream.read(&y)?;
    /// reducing.wait(&stream)?;
    /// # Ok(()) }
    /// ```
    #[track_caller]
    pub fn all_reduce<B: Writable>(
        &self,
        stream: &Stream,
        mut data: B,
        reduce: Reduce,
    ) -> Result<InFlight<B>> {
        Ok(self.calls().run(stream, |calls| calls.all_reduce(&mut data, reduce))?.holding(data))
    }

    /// Combines every rank's `input` into `output`, which has the same length.
    #[track_caller]
    pub fn all_reduce_into<B: Writable>(
        &self,
        stream: &Stream,
        input: &impl Readable<Element = B::Element>,
        mut output: B,
        reduce: Reduce,
    ) -> Result<InFlight<B>> {
        let call =
            self.calls().run(stream, |calls| calls.all_reduce_into(input, &mut output, reduce));
        Ok(call?.holding(output))
    }

    /// Combines every rank's `input`, and leaves this rank's part of the result in `output`.
    #[track_caller]
    pub fn reduce_scatter<B: Writable>(
        &self,
        stream: &Stream,
        input: &impl Readable<Element = B::Element>,
        mut output: B,
        reduce: Reduce,
    ) -> Result<InFlight<B>> {
        let call =
            self.calls().run(stream, |calls| calls.reduce_scatter(input, &mut output, reduce));
        Ok(call?.holding(output))
    }

    /// Fills `output` with every rank's `input`, in rank order.
    #[track_caller]
    pub fn all_gather<B: Writable>(
        &self,
        stream: &Stream,
        input: &impl Readable<Element = B::Element>,
        mut output: B,
    ) -> Result<InFlight<B>> {
        Ok(self.calls().run(stream, |calls| calls.all_gather(input, &mut output))?.holding(output))
    }

    /// Sends each rank its part of `input`, and fills `output` with every rank's part for this
    /// one, straight from and into the buffers. The parts lie in rank order with no gaps. The
    /// counts give their elements, one for each rank, and any may be zero.
    ///
    /// What a rank sends to another must be what that one expects from it. On CUDA only the
    /// `check_collectives` setting can tell. The parts travel as sends and receives do, so two ranks
    /// must agree on their order with those too.
    ///
    /// ```
    /// # use ebbtide::*;
    /// # fn dispatch(comm: &Communicator, stream: &Stream, tokens: &Buffer<F8E4M3>, sends: &[usize])
    /// # -> Result<Buffer<F8E4M3>> {
    /// // Tell each rank how much is coming, and then send it.
    /// let ones = vec![1; comm.world()];
    /// let ours = stream.upload(&Vec::from_iter(sends.iter().map(|&count| count as u64)))?;
    /// let theirs = comm.all_to_all(stream, &ours, &ones, stream.alloc(ones.len())?, &ones)?;
    /// let receives: Vec<_> = stream.read(&theirs.wait(stream)?)?.iter().map(|&n| n as usize).collect();
    /// let arrivals = stream.alloc(receives.iter().sum())?;
    /// comm.all_to_all(stream, tokens, sends, arrivals, &receives)?.wait(stream)
    /// # }
    /// ```
    #[track_caller]
    pub fn all_to_all<B: Writable>(
        &self,
        stream: &Stream,
        input: &impl Readable<Element = B::Element>,
        send_counts: &[usize],
        mut output: B,
        receive_counts: &[usize],
    ) -> Result<InFlight<B>> {
        let call = self
            .calls()
            .run(stream, |calls| calls.all_to_all(input, send_counts, &mut output, receive_counts));
        Ok(call?.holding(output))
    }

    /// Copies rank `root`'s `data` to every rank's.
    #[track_caller]
    pub fn broadcast<B: Writable>(
        &self,
        stream: &Stream,
        mut data: B,
        root: usize,
    ) -> Result<InFlight<B>> {
        Ok(self.calls().run(stream, |calls| calls.broadcast(&mut data, root))?.holding(data))
    }

    /// Sends `data` to a rank that receives as much, even if that is nothing. Ranks that send to
    /// each other at once must do so in a [`Communicator::group`].
    #[track_caller]
    pub fn send(&self, stream: &Stream, data: &impl Readable, to: usize) -> Result<InFlight<()>> {
        self.calls().run(stream, |calls| calls.send(data, to))
    }

    /// Fills `data` with what a rank sends.
    #[track_caller]
    pub fn receive<B: Writable>(
        &self,
        stream: &Stream,
        mut data: B,
        from: usize,
    ) -> Result<InFlight<B>> {
        Ok(self.calls().run(stream, |calls| calls.receive(&mut data, from))?.holding(data))
    }

    /// Queues the calls that `collect` adds as one, or none of them if it fails. Their buffers
    /// stay borrowed until the result is waited for or dropped.
    ///
    /// ```compile_fail,E0502
    /// # use ebbtide::*;
    /// # fn f(comm: Communicator, stream: Stream, mut y: Buffer<f32>) -> Result<()> {
    /// let reducing = comm.group(&stream, |group| group.all_reduce(&mut y, Reduce::Sum))?;
    /// stream.read(&y)?;
    /// reducing.wait(&stream)?;
    /// # Ok(()) }
    /// ```
    #[track_caller]
    pub fn group<'a>(
        &'a self,
        stream: &'a Stream,
        collect: impl FnOnce(&mut Group<'a>) -> Result<()>,
    ) -> Result<InFlight<&'a ()>> {
        Ok(self.calls().run(stream, collect)?.holding(&()))
    }

    /// An all-reduce of `count` elements on memory that ebbtide does not track; in place if the
    /// addresses are equal.
    ///
    /// # Safety
    ///
    /// Both addresses must be aligned device memory (on the host backend, host memory) of that
    /// size. Until the call has finished, or a stream that waited for it frees them in stream
    /// order, they must stay valid, nothing else may touch `output`, and nothing may write `input`.
    /// After an error, from this call or from its wait, `stream` has waited for whatever was queued.
    #[track_caller]
    pub unsafe fn all_reduce_raw(
        &self,
        stream: &Stream,
        input: u64,
        output: u64,
        count: usize,
        dtype: DType,
        reduce: Reduce,
    ) -> Result<InFlight<()>> {
        let operation = Operation::AllReduce(reduce);
        self.calls().run(stream, |group| group.push(operation, dtype, count, [input, output]))
    }

    /// An all-gather of `count` elements from each rank, on memory that ebbtide does not track.
    ///
    /// # Safety
    ///
    /// As [`Communicator::all_reduce_raw`], with an `output` that has room for every rank's part.
    #[track_caller]
    pub unsafe fn all_gather_raw(
        &self,
        stream: &Stream,
        input: u64,
        output: u64,
        count: usize,
        dtype: DType,
    ) -> Result<InFlight<()>> {
        let operation = Operation::AllGather;
        self.calls().run(stream, |group| group.push(operation, dtype, count, [input, output]))
    }
}
