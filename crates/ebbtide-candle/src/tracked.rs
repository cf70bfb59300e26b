//! Collectives on tensors that lie in ebbtide's buffers, whose uses the tracker then knows.

use std::ops::Range;
use std::sync::{Arc, PoisonError, RwLock};

use ebbtide::{Buffer, Communicator, Element, Fence, Reduce, Stream};

use crate::Result;
use crate::collectives::Operation;

/// A tensor's bytes within the buffer that holds them.
pub(crate) struct Part {
    pub buffer: Arc<RwLock<Buffer<u8>>>,
    pub bytes: Range<usize>,
}

impl Part {
    /// Whether `stream` allocated it. A buffer from elsewhere never learns that `stream` has waited
    /// for a collective, so tracking would hold its memory back.
    pub fn belongs_to(&self, stream: &Stream) -> bool {
        let buffer = self.buffer.read().unwrap_or_else(PoisonError::into_inner);
        let home = buffer.stream();
        home.id() == stream.id()
            && home.runtime().address_range() == stream.runtime().address_range()
    }

    /// Makes `stream` wait for the collective that wrote it, and fails if that has failed.
    pub fn wait(&self, stream: &Stream) -> Result<()> {
        let buffer = self.buffer.read().unwrap_or_else(PoisonError::into_inner);
        Ok(buffer.read_on(stream).map(drop)?)
    }
}

pub(crate) fn all_reduce_in_place<T: Element>(
    inline: &Communicator,
    stream: &Stream,
    data: &Part,
    reduce: Reduce,
) -> Result<()> {
    let mut buffer = data.buffer.write().unwrap_or_else(PoisonError::into_inner);
    let mut bytes = buffer.slice_mut(data.bytes.clone())?;
    inline.all_reduce(stream, bytes.cast_mut::<T>()?, reduce)?.wait(stream)?;
    Ok(())
}

/// Returns the collective's end. The two parts lie in different buffers.
pub(crate) fn start<T: Element>(
    communicator: &Communicator,
    stream: &Stream,
    (input, output): (&Part, &Part),
    operation: Operation,
) -> Result<Fence> {
    let source = input.buffer.read().unwrap_or_else(PoisonError::into_inner);
    let mut target = output.buffer.write().unwrap_or_else(PoisonError::into_inner);
    let from = source.slice(input.bytes.clone())?.cast::<T>()?;
    let mut bytes = target.slice_mut(output.bytes.clone())?;
    let to = bytes.cast_mut::<T>()?;
    let running = match operation {
        Operation::AllReduce(reduce) => communicator.all_reduce_into(stream, &from, to, reduce),
        Operation::AllGather => communicator.all_gather(stream, &from, to),
    };
    Ok(running?.fence())
}

#[cfg(test)]
mod tests {
    use ebbtide::{BackendKind, CommId, Runtime};

    use super::*;

    fn open() -> Result<(Runtime, Stream, Communicator)> {
        let runtime = Runtime::builder().backend(BackendKind::Host).open()?;
        let communicator = Communicator::join(&runtime, CommId::new(&runtime)?, 0, 1)?;
        Ok((runtime.clone(), runtime.stream()?, communicator))
    }

    fn part(stream: &Stream, contents: &[u8], bytes: Range<usize>) -> Result<Part> {
        Ok(Part { buffer: Arc::new(RwLock::new(stream.upload(contents)?)), bytes })
    }

    #[test]
    fn a_dropped_input_is_pending_until_its_collective_has_run() -> Result<()> {
        for operation in [Operation::AllReduce(Reduce::Sum), Operation::AllGather] {
            let (runtime, stream, communicator) = open()?;
            let input = part(&stream, &[1, 2, 3, 4, 5, 6, 7, 8], 4..8)?;
            let output = part(&stream, &[0; 4], 0..4)?;
            let gate = communicator.stream().hold()?;
            start::<u32>(&communicator, &stream, (&input, &output), operation)?;
            drop(input);
            assert_eq!(runtime.stats().pending_bytes, 256);
            let _scribble = stream.upload(&[9u8; 8])?;
            drop(gate);
            output.wait(&stream)?;
            assert_eq!(runtime.stats().pending_bytes, 0);
            assert_eq!(stream.read(&*output.buffer.read().unwrap())?, [5, 6, 7, 8]);
        }
        Ok(())
    }

    #[test]
    fn the_result_of_a_failed_collective_is_refused_by_its_wait_and_by_later_calls() -> Result<()> {
        let (runtime, stream, communicator) = open()?;
        let (input, output) = (part(&stream, &[1; 4], 0..4)?, part(&stream, &[0; 4], 0..4)?);
        let gate = communicator.stream().hold()?;
        start::<u32>(&communicator, &stream, (&input, &output), Operation::AllGather)?;
        communicator.abort();
        drop(gate);
        let failed =
            |result| matches!(result, Err(crate::Error::Runtime(ebbtide::Error::Collective(_))));
        assert!(failed(output.wait(&stream)));

        let next = Communicator::join(&runtime, CommId::new(&runtime)?, 0, 1)?.inline();
        assert!(failed(all_reduce_in_place::<u32>(&next, &stream, &output, Reduce::Sum)));
        all_reduce_in_place::<u32>(&next, &stream, &input, Reduce::Sum)
    }

    #[test]
    fn a_part_belongs_only_to_the_stream_that_allocated_it() -> Result<()> {
        let ((runtime, stream, _), (_, namesake, _)) = (open()?, open()?);
        let data = part(&stream, &[0; 4], 0..4)?;
        assert_eq!(namesake.id(), stream.id());
        assert!(data.belongs_to(&stream));
        assert!(!data.belongs_to(&runtime.stream()?) && !data.belongs_to(&namesake));
        Ok(())
    }
}
