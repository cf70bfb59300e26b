//! Collectives on tensors, whatever their device.

use std::fmt;

use candle_core::shape::Dim;
use candle_core::{Device, Shape, Tensor};
use ebbtide::{BackendKind, Communicator, Reduce, Runtime, Stream};

use crate::cpu;
#[cfg(feature = "cuda")]
use crate::cuda;
use crate::error::{Result, invalid};

/// What makes a started collective's flat result.
pub(crate) type Finish = Box<dyn FnOnce() -> Result<Tensor> + Send>;

#[derive(Clone, Copy)]
pub(crate) enum Operation {
    AllReduce(Reduce),
    AllGather,
}

impl Operation {
    pub(crate) fn output_len(self, input: &Tensor, communicator: &Communicator) -> usize {
        match self {
            Self::AllReduce(_) => input.elem_count(),
            Self::AllGather => input.elem_count() * communicator.world(),
        }
    }
}

/// One rank's collectives on the tensors of one candle device.
///
/// Every rank must make the same calls in the same order. Results carry no gradient. A call that
/// a peer never joins fails after the runtime's `deadline` setting.
///
/// ```
/// use candle_core::{Device, Tensor};
/// use ebbtide::{BackendKind, CommId, Communicator, Reduce, Runtime};
/// use ebbtide_candle::Collectives;
///
/// let runtime = Runtime::builder().backend(BackendKind::Host).open()?;
/// let communicator = Communicator::join(&runtime, CommId::new(&runtime)?, 0, 1)?;
/// let collectives = Collectives::new(&runtime, &communicator, &Device::Cpu)?;
///
/// let partial = Tensor::new(&[1f32, 2.], &Device::Cpu)?;
/// let summing = collectives.start_all_reduce(&partial, Reduce::Sum)?;
/// let meanwhile = partial.sqr()?;
/// let total = (summing.wait()? + meanwhile)?;
///
/// collectives.synchronize()?;
/// assert_eq!(total.to_vec1::<f32>()?, [2., 6.]);
/// # Ok::<(), ebbtide_candle::Error>(())
/// ```
#[derive(Clone)]
pub struct Collectives {
    overlapped: Communicator,
    inline: Communicator,
    /// On CUDA, the stream that candle launches on.
    stream: Stream,
    device: Device,
}

impl Collectives {
    /// Pairs a communicator with a device: the CPU with the host backend, or a device from
    /// `Device::new_cuda_with_stream` with the CUDA backend on the same GPU.
    pub fn new(runtime: &Runtime, communicator: &Communicator, device: &Device) -> Result<Self> {
        let stream = match (device, runtime.device().backend) {
            (Device::Cpu, BackendKind::Host) => runtime.stream()?,
            #[cfg(feature = "cuda")]
            (Device::Cuda(gpu), BackendKind::Cuda) => cuda::attach(runtime, gpu)?,
            (_, backend) => {
                return invalid(format!(
                    "the {backend} backend cannot serve tensors on {:?}: CPU tensors need the host \
                     backend, and CUDA tensors need the cuda backend and ebbtide-candle's `cuda` \
                     feature",
                    device.location()
                ));
            }
        };
        Ok(Self {
            overlapped: communicator.clone(),
            inline: communicator.inline(),
            stream,
            device: device.clone(),
        })
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.inline.rank()
    }

    /// The number of ranks.
    pub fn world(&self) -> usize {
        self.inline.world()
    }

    /// The device whose tensors this takes.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Reduces a contiguous tensor over the ranks, in place. Its clones and views change with it.
    ///
    /// On CUDA this is queued on candle's own stream and allocates nothing.
    pub fn all_reduce(&self, tensor: &Tensor, reduce: Reduce) -> Result<()> {
        self.check_device(tensor)?;
        if !tensor.is_contiguous() {
            return invalid("an all-reduce in place needs a contiguous tensor");
        }
        #[cfg(feature = "cuda")]
        if self.device.is_cuda() {
            return cuda::all_reduce_in_place(&self.inline, &self.stream, tensor, reduce);
        }
        let reduced = self.start(&self.inline, tensor, Operation::AllReduce(reduce))?()?;
        Ok(tensor.flatten_all()?.slice_set(&reduced, 0, 0)?)
    }

    /// Joins the ranks' tensors along `dim`, in rank order.
    pub fn all_gather(&self, tensor: &Tensor, dim: impl Dim) -> Result<Tensor> {
        self.gather_on(&self.inline, tensor, dim)?.wait()
    }

    /// Starts an all-reduce into a new tensor, on the communicator's stream, so that it overlaps
    /// with what follows. `tensor` may be read or dropped meanwhile, but not changed in place.
    pub fn start_all_reduce(&self, tensor: &Tensor, reduce: Reduce) -> Result<PendingTensor> {
        Ok(PendingTensor {
            finish: self.start(&self.overlapped, tensor, Operation::AllReduce(reduce))?,
            part: tensor.shape().clone(),
            gathered: None,
        })
    }

    /// Starts [`all_gather`](Self::all_gather) as [`start_all_reduce`](Self::start_all_reduce)
    /// starts an all-reduce.
    pub fn start_all_gather(&self, tensor: &Tensor, dim: impl Dim) -> Result<PendingTensor> {
        self.gather_on(&self.overlapped, tensor, dim)
    }

    /// Waits, at most until the deadline, for the device's queued work, and then checks that no
    /// collective failed.
    ///
    /// Call it before reading results on the host. candle's own reads have no deadline, and would
    /// return whatever an aborted collective left behind.
    pub fn synchronize(&self) -> Result<()> {
        let waited = self.stream.synchronize();
        // The communicator's error comes first, because it names the rank and the call.
        self.inline.check()?;
        Ok(waited?)
    }

    fn gather_on(
        &self,
        communicator: &Communicator,
        tensor: &Tensor,
        dim: impl Dim,
    ) -> Result<PendingTensor> {
        let dim = dim.to_index(tensor.shape(), "all-gather")?;
        Ok(PendingTensor {
            finish: self.start(communicator, tensor, Operation::AllGather)?,
            part: tensor.shape().clone(),
            gathered: Some((dim, self.world())),
        })
    }

    fn start(
        &self,
        communicator: &Communicator,
        tensor: &Tensor,
        operation: Operation,
    ) -> Result<Finish> {
        self.check_device(tensor)?;
        let input = tensor.detach().flatten_all()?.contiguous()?;
        #[cfg(feature = "cuda")]
        if self.device.is_cuda() {
            return cuda::start(communicator, &self.stream, input, operation);
        }
        with_element!(input.dtype(), T => cpu::start::<T>(communicator, &self.stream, &input, operation))
    }

    fn check_device(&self, tensor: &Tensor) -> Result<()> {
        if tensor.device().same_device(&self.device) {
            return Ok(());
        }
        invalid(format!(
            "the tensor is on {:?}, but these collectives were made for {:?}",
            tensor.device(),
            self.device
        ))
    }
}

impl fmt::Debug for Collectives {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Collectives")
            .field("rank", &self.rank())
            .field("world", &self.world())
            .field("device", &self.device)
            .finish()
    }
}

/// The result of a collective that may still be running. Dropping it is safe and leaks nothing.
#[must_use = "the result is only reached through `wait`"]
pub struct PendingTensor {
    finish: Finish,
    /// The shape of one rank's input.
    part: Shape,
    /// For an all-gather, the dimension to join along and the number of parts.
    gathered: Option<(usize, usize)>,
}

impl PendingTensor {
    /// Gives the result. On CUDA the device's stream waits and the host goes on. On the CPU the
    /// host waits, at most until the deadline.
    pub fn wait(self) -> Result<Tensor> {
        let flat = (self.finish)()?;
        let Some((dim, parts)) = self.gathered else {
            return Ok(flat.reshape(self.part)?);
        };
        let stacked = flat.reshape([&[parts], self.part.dims()].concat())?;
        // Moves the ranks' axis to just before `dim`. When that is 0, nothing is copied.
        let order: Vec<usize> = (1..=dim).chain([0]).chain(dim + 1..stacked.rank()).collect();
        let mut joined = self.part.into_dims();
        joined[dim] *= parts;
        Ok(stacked.permute(order)?.reshape(joined)?)
    }
}

impl fmt::Debug for PendingTensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PendingTensor").field("part", &self.part).finish_non_exhaustive()
    }
}
