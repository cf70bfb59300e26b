//! What the driver sees of pages, and of a pool that sleeps.

use std::fs;

use ebbtide::cuda::{self, Library};
use ebbtide::cudarc::driver::sys::{self, CUdevice_attribute};
use ebbtide::{PoolOptions, Sleep};

use crate::processes::in_processes;
use crate::{MIB, Outcome, on_gpu};

#[test]
#[ignore = "needs a GPU"]
fn a_network_card_can_reach_an_ordinary_page_where_the_gpu_allows_it() -> Outcome {
    in_processes(1, &[], |_| {
        let runtime = on_gpu().open()?;
        let buffer = runtime.stream()?.alloc::<u8>(1)?;
        let supported = runtime.cuda_context()?.attribute(
            CUdevice_attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
        )?;
        // SAFETY: the address is mapped, the pointers are to locals, and the properties are
        // plain data.
        let properties = unsafe {
            let (mut page, mut properties) = (0, std::mem::zeroed());
            sys::cuMemRetainAllocationHandle(&mut page, buffer.address() as _).result()?;
            sys::cuMemGetAllocationPropertiesFromHandle(&mut properties, page).result()?;
            sys::cuMemRelease(page).result()?;
            properties
        };
        assert_eq!(i32::from(properties.allocFlags.gpuDirectRDMACapable), supported);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn waking_beside_a_busy_stream_leaves_one_thread_however_many_pages() -> Outcome {
    in_processes(1, &[], |_| {
        let runtime = on_gpu().set("page_size", "2MiB").open()?;
        let (stream, busy) = (runtime.stream()?, runtime.stream()?);
        let pool = runtime.pool(PoolOptions::new("weights"))?;
        let values: Vec<u32> = (0..16 * MIB as u32).collect();
        let mut weights = pool.alloc::<u32>(&stream, values.len())?;
        stream.write(&values, &mut weights)?;
        pool.sleep(Sleep::Offload)?;

        // Before CUDA 13, freeing waits for every stream, so each thread that does it is still there.
        let gate = busy.hold()?;
        pool.wake()?;
        let names = fs::read_dir("/proc/self/task")?
            .filter_map(|task| fs::read_to_string(task.ok()?.path().join("comm")).ok());
        let freeing = names.filter(|name| name.trim() == "ebbtide-unpin").count();
        drop(gate);
        assert!(freeing <= 1, "{freeing} threads");
        assert!(stream.read(&weights)? == values);
        Ok(())
    })
}

#[test]
#[ignore = "needs a GPU"]
fn giving_pinned_memory_back_beside_a_stuck_stream_holds_up_no_other() -> Outcome {
    in_processes(1, &[], |_| {
        if cuda::load(Library::Driver)?.version.starts_with("12.") {
            return Ok(());
        }
        let (runtime, other) = (on_gpu().open()?, on_gpu().open()?.stream()?);
        let (stream, stuck) = (runtime.stream()?, runtime.stream()?);
        let pool = runtime.pool(PoolOptions::new("weights"))?;
        let mut weights = pool.alloc::<u32>(&stream, 4)?;
        stream.fill(&mut weights, 1)?;
        pool.sleep(Sleep::Offload)?;
        other.read(&other.upload(&[1u8])?)?;

        let _gate = stuck.hold()?;
        pool.wake()?;
        drop(runtime.pinned::<u8>(8 * MIB as usize)?);
        runtime.trim()?;
        drop(other);
        stream.fill(&mut weights.slice_mut(2..)?, 2)?;
        assert_eq!(stream.read(&weights)?, [1, 1, 2, 2]);
        assert_eq!(runtime.stats().host_reserved_bytes, 0);
        Ok(())
    })
}

/// With one GPU it is shared with its owner, which makes the same calls.
#[test]
#[ignore = "needs a GPU"]
fn another_gpu_can_use_pages_from_before_and_after_the_sharing() -> Outcome {
    let (runtime, count) = (on_gpu().open()?, cuda::device_count()?);
    let stream = runtime.stream()?;
    let before = stream.alloc::<u8>(8 * MIB as usize)?;
    runtime.share_memory_with(count - 1)?;
    let after = stream.alloc::<u8>(64 * MIB as usize)?;
    runtime.cuda_context()?.bind_to_thread()?;
    for address in [before.address(), after.address() + 63 * MIB] {
        let (kind, mut flags) = (sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as i32, 0);
        let location = [kind, count as i32 - 1];
        // SAFETY: a location is a kind and a device, and both pointers are valid for the call.
        unsafe { sys::cuMemGetAccess(&mut flags, location.as_ptr().cast(), address) }.result()?;
        assert_eq!(flags, sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE as u64);
    }
    assert!(runtime.share_memory_with(count).is_err());
    Ok(())
}
