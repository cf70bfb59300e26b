//! Collectives on CPU tensors, with a thread for each rank.

use std::sync::Barrier;

use candle_core::{DType, Device, Tensor};
use ebbtide::{BackendKind, CommId, Communicator, Reduce, Runtime};
use ebbtide_candle::{Collectives, Error, Result};

fn on_ranks(
    world: usize,
    deadline: &str,
    body: impl Fn(&Collectives, &Runtime) -> Result<()> + Sync,
) {
    let open = || Runtime::builder().backend(BackendKind::Host).set("deadline", deadline).open();
    let id = CommId::new(&open().unwrap()).unwrap();
    let done = Barrier::new(world);
    let run = |rank| {
        let runtime = open().unwrap();
        let communicator = Communicator::join(&runtime, id, rank, world).unwrap();
        let collectives = Collectives::new(&runtime, &communicator, &Device::Cpu).unwrap();
        let result =
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| body(&collectives, &runtime)));
        done.wait();
        result.unwrap().unwrap();
    };
    std::thread::scope(|scope| {
        for rank in 0..world {
            scope.spawn(move || run(rank));
        }
    });
}

/// `[[0, 1, 2], [3, 4, 5]]`, plus ten times the rank.
fn part(collectives: &Collectives) -> Result<Tensor> {
    let first = 10. * collectives.rank() as f32;
    Ok(Tensor::arange(first, first + 6., &Device::Cpu)?.reshape((2, 3))?)
}

#[test]
fn all_reduce_sums_every_dtype_in_place() {
    use DType::{BF16, F16, F32, F64, I32, I64, U8, U32};
    on_ranks(3, "60s", |collectives, _| {
        for dtype in [U8, U32, I32, I64, F16, BF16, F32, F64] {
            let tensor = part(collectives)?.to_dtype(dtype)?;
            collectives.all_reduce(&tensor, Reduce::Sum)?;
            let sums = tensor.to_dtype(F32)?.to_vec2::<f32>()?;
            assert_eq!(sums, [[30., 33., 36.], [39., 42., 45.]], "{dtype:?}");
        }
        Ok(())
    });
}

#[test]
fn all_reduce_of_a_view_leaves_the_rest_alone() {
    on_ranks(2, "60s", |collectives, _| {
        let tensor = part(collectives)?;
        let before = tensor.to_vec2::<f32>()?;
        collectives.all_reduce(&tensor.get(1)?, Reduce::Sum)?;
        assert_eq!(tensor.to_vec2::<f32>()?, [before[0].clone(), vec![16., 18., 20.]]);
        Ok(())
    });
}

#[test]
fn scalars_and_empty_tensors_are_reduced() {
    on_ranks(2, "60s", |collectives, _| {
        let scalar = Tensor::new(collectives.rank() as f32 + 1., &Device::Cpu)?;
        collectives.all_reduce(&scalar, Reduce::Max)?;
        assert_eq!(scalar.to_scalar::<f32>()?, 2.);
        let empty = Tensor::zeros((0, 3), DType::F32, &Device::Cpu)?;
        collectives.all_reduce(&empty, Reduce::Sum)?;
        assert_eq!(collectives.all_gather(&empty, 1)?.dims(), [0, 6]);
        Ok(())
    });
}

#[test]
fn all_gather_equals_concatenation_along_each_dimension() {
    let of_rank =
        |rank: u32| Tensor::arange(rank * 24, rank * 24 + 24, &Device::Cpu)?.reshape((2, 3, 4));
    on_ranks(3, "60s", |collectives, _| {
        let all = [of_rank(0)?, of_rank(1)?, of_rank(2)?];
        for dim in 0..3 {
            let expected = Tensor::cat(&all, dim)?.to_vec3::<u32>()?;
            let mine = &all[collectives.rank()];
            assert_eq!(collectives.all_gather(mine, dim)?.to_vec3::<u32>()?, expected);
            assert_eq!(
                collectives.start_all_gather(mine, dim)?.wait()?.to_vec3::<u32>()?,
                expected
            );
        }
        Ok(())
    });
}

#[test]
fn overlapped_results_may_be_taken_out_of_order_and_keep_their_input() {
    on_ranks(2, "60s", |collectives, _| {
        let input = part(collectives)?;
        let sum = collectives.start_all_reduce(&input.t()?, Reduce::Sum)?;
        let least = collectives.start_all_reduce(&input, Reduce::Min)?;
        assert_eq!(least.wait()?.to_vec2::<f32>()?, [[0., 1., 2.], [3., 4., 5.]]);
        assert_eq!(sum.wait()?.to_vec2::<f32>()?, [[10., 16.], [12., 18.], [14., 20.]]);
        assert_eq!(input.to_vec2::<f32>()?, part(collectives)?.to_vec2::<f32>()?);
        Ok(())
    });
}

#[test]
fn results_that_nobody_waits_for_leak_nothing() {
    on_ranks(2, "60s", |collectives, runtime| {
        let before = runtime.stats().live_bytes;
        for _ in 0..50 {
            drop(collectives.start_all_gather(&part(collectives)?, 0)?);
        }
        runtime.synchronize()?;
        assert_eq!(runtime.stats().live_bytes, before);
        Ok(())
    });
}

#[test]
fn a_peer_that_never_calls_gives_an_error_and_no_data() {
    on_ranks(2, "300ms", |collectives, _| {
        if collectives.rank() == 0 {
            let tensor = part(collectives)?;
            let error = collectives.all_reduce(&tensor, Reduce::Sum).unwrap_err();
            assert!(matches!(error, Error::Runtime(ebbtide::Error::Collective(_))), "{error}");
            assert!(collectives.synchronize().is_err());
            assert_eq!(tensor.to_vec2::<f32>()?, part(collectives)?.to_vec2::<f32>()?);
        }
        Ok(())
    });
}

#[test]
fn unsuitable_tensors_are_refused_by_name() {
    on_ranks(1, "60s", |collectives, _| {
        let refusal =
            |tensor| collectives.all_reduce(&tensor, Reduce::Sum).unwrap_err().to_string();
        assert!(refusal(part(collectives)?.t()?).contains("contiguous"));
        assert!(refusal(part(collectives)?.to_dtype(DType::I16)?).contains("I16"));
        let error = collectives.all_gather(&part(collectives)?, 2).unwrap_err();
        assert!(error.to_string().contains("out of range"), "{error}");
        Ok(())
    });
}

#[test]
fn a_backend_that_holds_no_bytes_is_refused() -> Result<()> {
    let runtime = Runtime::builder().backend(BackendKind::Sim).open()?;
    let communicator = Communicator::join(&runtime, CommId::new(&runtime)?, 0, 1)?;
    let error = Collectives::new(&runtime, &communicator, &Device::Cpu).unwrap_err();
    assert!(error.to_string().contains("host backend"), "{error}");
    Ok(())
}
