//! An application that already uses cudarc: its own context, stream and kernel, on ebbtide's
//! buffers, followed by an all-reduce. Needs a GPU and NVRTC.

use ebbtide::cuda::{self, Library};
use ebbtide::cudarc::driver::{CudaContext, LaunchConfig, PushKernelArg};
use ebbtide::cudarc::nvrtc;
use ebbtide::{CommId, Communicator, Reduce, Runtime};

const SOURCE: &str = r#"
extern "C" __global__ void square(const float *x, float *y, unsigned n) {
    unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = x[i] * x[i];
}"#;

fn main() -> anyhow::Result<()> {
    // cudarc would panic over a missing library; this gives an error that names it.
    cuda::load(Library::Driver)?;
    cuda::load(Library::Nvrtc)?;
    let context = CudaContext::new(0)?;
    let own_stream = context.new_stream()?;

    let runtime = Runtime::builder().cuda_context(context.clone()).open()?;
    let stream = runtime.attach(&own_stream)?;
    let comm = Communicator::join(&runtime, CommId::new(&runtime)?, 0, 1)?;

    let ptx = nvrtc::compile_ptx(SOURCE)?;
    let square =
        runtime.charge("loaded modules", || context.load_module(ptx)?.load_function("square"))?;

    let x = stream.upload(&[1.0f32, 2.0, 3.0])?;
    let mut y = stream.alloc::<f32>(x.len())?;
    {
        // The guards order the stream after other uses, and last until the kernel is queued.
        let (input, output, n) = (x.read_on(&stream)?, y.write_on(&stream)?, x.len() as u32);
        let mut launch = own_stream.launch_builder(&square);
        launch.arg(&input).arg(&output).arg(&n);
        // SAFETY: the arguments match the kernel, which stays within `n` elements.
        unsafe { launch.launch(LaunchConfig::for_num_elems(n)) }?;
    }
    drop(x); // safe at once, though the kernel may not have started

    let y = comm.all_reduce(&stream, y, Reduce::Sum)?.wait(&stream)?;
    let squares = stream.read(&y)?;
    assert_eq!(squares, [1.0, 4.0, 9.0]);
    println!("{squares:?}");
    Ok(())
}

#[test]
#[ignore = "needs a GPU"]
fn runs() -> anyhow::Result<()> {
    main()
}
