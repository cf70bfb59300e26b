//! Virtual memory management: addresses, physical pages and mappings.

use std::collections::BTreeMap;
use std::sync::Mutex;

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::context::{Context, check, driver};
use crate::backend::PageHandle;
use crate::{Error, Result, lock};

pub(super) struct Pages {
    context: Context,
    /// Whether a network card can reach pages that are made for it.
    rdma: bool,
    sharing: Mutex<Sharing>,
}

struct Sharing {
    /// The GPUs that can use the pages, the owner first.
    devices: Vec<sys::CUdevice>,
    /// The size of each mapping, by its address.
    mappings: BTreeMap<u64, u64>,
}

pub(super) fn location(kind: sys::CUmemLocationType, device: sys::CUdevice) -> sys::CUmemLocation {
    // SAFETY: a location is a kind and a device in every CUDA version. The second field's name is
    // not stable: it moved into a union in 13.2.
    unsafe { std::mem::transmute([kind as i32, device]) }
}

fn on_gpu(device: sys::CUdevice) -> sys::CUmemLocation {
    location(sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE, device)
}

pub(super) fn properties_at(location: sys::CUmemLocation) -> sys::CUmemAllocationProp {
    sys::CUmemAllocationProp {
        type_: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        location,
        // SAFETY: zero is a valid value of each field, and asks for nothing special.
        ..unsafe { std::mem::zeroed() }
    }
}

pub(super) fn access_from(location: sys::CUmemLocation) -> sys::CUmemAccessDesc {
    let flags = sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    sys::CUmemAccessDesc { location, flags }
}

pub(super) fn set_access(address: u64, bytes: u64, access: &[sys::CUmemAccessDesc]) -> Result<()> {
    // SAFETY: the pointer is to that many descriptors.
    unsafe { driver!(cuMemSetAccess(address, bytes as usize, access.as_ptr(), access.len())) }
}

impl Pages {
    pub fn new(context: &Context) -> Result<Self> {
        if !context.has(Attribute::CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED) {
            let message = "this GPU does not support CUDA's virtual memory management";
            return Err(Error::Unsupported(message.to_owned()));
        }
        let rdma =
            context.has(Attribute::CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED);
        let sharing =
            Sharing { devices: vec![context.cudarc().cu_device()], mappings: BTreeMap::new() };
        Ok(Self { context: context.clone(), rdma, sharing: Mutex::new(sharing) })
    }

    fn properties(&self) -> sys::CUmemAllocationProp {
        let mut properties = properties_at(on_gpu(self.context.cudarc().cu_device()));
        // As `cudaMalloc`'s memory is: the application may register any buffer for RDMA.
        properties.allocFlags.gpuDirectRDMACapable = self.rdma.into();
        properties
    }

    /// NCCL registers only multiples of the recommended size, itself a multiple of the least.
    pub fn granularity(&self) -> Result<u64> {
        let _entered = self.context.enter_relaxed()?;
        let kind = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_RECOMMENDED;
        let mut bytes = 0;
        // SAFETY: both pointers are valid for the call.
        unsafe { driver!(cuMemGetAllocationGranularity(&mut bytes, &self.properties(), kind)) }?;
        Ok(bytes as u64)
    }

    pub fn reserve(&self, bytes: u64, alignment: u64) -> Result<u64> {
        let _entered = self.context.enter_relaxed()?;
        let (bytes, alignment, mut address) = (bytes as usize, alignment as usize, 0);
        // SAFETY: the pointer is valid for the call.
        unsafe { driver!(cuMemAddressReserve(&mut address, bytes, alignment, 0, 0)) }?;
        Ok(address)
    }

    pub fn unreserve(&self, address: u64, bytes: u64) -> Result<()> {
        let _entered = self.context.enter_relaxed()?;
        // SAFETY: the driver refuses anything but a whole reservation with nothing mapped.
        unsafe { driver!(cuMemAddressFree(address, bytes as usize)) }
    }

    pub fn create(&self, bytes: u64, exportable: bool) -> Result<Option<PageHandle>> {
        let _entered = self.context.enter_relaxed()?;
        let mut handle = 0;
        let mut create = |properties: &sys::CUmemAllocationProp| {
            // SAFETY: both pointers are valid for the call.
            unsafe { sys::cuMemCreate(&mut handle, bytes as usize, properties, 0) }
        };
        let code = if exportable {
            // A GPU may support the fabric on a machine where this user cannot reach it.
            match create(&self.exportable(true)) {
                CUresult::CUDA_ERROR_NOT_PERMITTED | CUresult::CUDA_ERROR_NOT_SUPPORTED => {
                    create(&self.exportable(false))
                }
                code => code,
            }
        } else {
            create(&self.properties())
        };
        if code == CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            return Ok(None);
        }
        check("cuMemCreate", code).map(|()| Some(PageHandle(handle)))
    }

    /// What NCCL needs in order to share a page with other processes.
    fn exportable(&self, try_fabric: bool) -> sys::CUmemAllocationProp {
        type Kind = sys::CUmemAllocationHandleType;
        let mut properties = self.properties();
        properties.requestedHandleTypes = Kind::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        if try_fabric
            && self.context.has(Attribute::CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED)
        {
            properties.requestedHandleTypes.0 |= Kind::CU_MEM_HANDLE_TYPE_FABRIC.0;
        }
        properties
    }

    pub fn release(&self, page: PageHandle) -> Result<()> {
        let _entered = self.context.enter_relaxed()?;
        // SAFETY: the handle came from `create`, and the runtime releases each one once.
        unsafe { driver!(cuMemRelease(page.0)) }
    }

    pub fn map(&self, address: u64, bytes: u64, page: PageHandle) -> Result<()> {
        let _entered = self.context.enter_relaxed()?;
        // SAFETY: the handle is alive, and the driver refuses addresses not reserved and vacant.
        unsafe { driver!(cuMemMap(address, bytes as usize, 0, page.0, 0)) }?;
        lock(&self.sharing).mappings.insert(address, bytes);
        Ok(())
    }

    pub fn grant_access(&self, address: u64, bytes: u64) -> Result<()> {
        let _entered = self.context.enter_relaxed()?;
        let access: Vec<_> =
            lock(&self.sharing).devices.iter().map(|&gpu| access_from(on_gpu(gpu))).collect();
        set_access(address, bytes, &access)
    }

    /// Lets a GPU use every mapping, now and later.
    pub fn share_with(&self, device: sys::CUdevice) -> Result<()> {
        let _entered = self.context.enter_relaxed()?;
        // Held throughout, so that no mapping goes meanwhile or is left out.
        let mut sharing = lock(&self.sharing);
        for (&address, &bytes) in &sharing.mappings {
            set_access(address, bytes, &[access_from(on_gpu(device))])?;
        }
        if !sharing.devices.contains(&device) {
            sharing.devices.push(device);
        }
        Ok(())
    }

    pub fn unmap(&self, address: u64, bytes: u64) -> Result<()> {
        let _entered = self.context.enter_relaxed()?;
        lock(&self.sharing).mappings.remove(&address);
        // SAFETY: the runtime unmaps only after the host has seen the last use finish.
        unsafe { driver!(cuMemUnmap(address, bytes as usize)) }
            .inspect_err(|_| _ = lock(&self.sharing).mappings.insert(address, bytes))
    }
}
