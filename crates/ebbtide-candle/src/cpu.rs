//! Collectives on CPU tensors.
//!
//! The data is copied through ebbtide buffers. A worker thread that outlives a missed deadline
//! then never touches memory that candle has freed.

use candle_core::{Device, Tensor, WithDType};
use ebbtide::{Communicator, Element, Stream};

use crate::Result;
use crate::collectives::{Finish, Operation};

pub(crate) fn start<T: Element + WithDType>(
    communicator: &Communicator,
    stream: &Stream,
    input: &Tensor,
    operation: Operation,
) -> Result<Finish> {
    let len = operation.output_len(input, communicator);
    let part = stream.upload(&input.to_vec1::<T>()?)?;
    let running = match operation {
        Operation::AllReduce(reduce) => communicator.all_reduce(stream, part, reduce)?,
        Operation::AllGather => communicator.all_gather(stream, &part, stream.alloc::<T>(len)?)?,
    };
    let stream = stream.clone();
    Ok(Box::new(move || {
        let values = stream.read(&running.synchronize()?)?;
        Ok(Tensor::from_vec(values, len, &Device::Cpu)?)
    }))
}
