//! What each library is called, what it must contain, and how to ask for its version.

use std::ffi::{CStr, c_int, c_uint};

use super::Handle;
use crate::backend::cuda::nvml;
use crate::backend::cuda::public::Library;

pub(super) struct Entry {
    /// Run-time names, the newest first. If there are several, each ends in its CUDA version.
    pub files: &'static [&'static str],
    /// The name that only a development package provides.
    pub link: &'static str,
    /// The start of the name of a file in the same folder that must be loaded too.
    pub companion: Option<&'static str>,
    pub used_by_cudarc: bool,
    /// The newest of the functions in use: a library that has these has the older ones.
    pub functions: &'static [&'static CStr],
    pub version: fn(&Handle) -> Option<String>,
    pub remedy: &'static str,
}

pub(super) fn entry(library: Library) -> &'static Entry {
    match library {
        Library::Driver => &Entry {
            files: &["libcuda.so.1"],
            link: "libcuda.so",
            companion: None,
            used_by_cudarc: true,
            functions: &[
                c"cuInit",
                c"cuMemCreate",
                c"cuStreamGetCaptureInfo_v3",
                c"cuStreamWaitValue32_v2",
                c"cuEventElapsedTime_v2",
            ],
            version: driver_version,
            remedy: "The cuda backend needs an NVIDIA driver for CUDA 12.8 or later",
        },
        Library::Nccl => &Entry {
            files: &["libnccl.so.2"],
            link: "libnccl.so",
            companion: None,
            used_by_cudarc: true,
            functions: &[
                c"ncclGetVersion",
                c"ncclCommSplit",
                c"ncclCommRegister",
                // Stands for NCCL 2.22, the first in which an abort can be part of a group.
                c"ncclGroupSimulateEnd",
            ],
            version: nccl_version,
            remedy: "Install NCCL 2.22 or later (pip install nvidia-nccl-cu13), or name its \
                     folder in EBBTIDE_LIBRARY_PATH",
        },
        Library::Cublas => &Entry {
            files: &["libcublas.so.13", "libcublas.so.12"],
            link: "libcublas.so",
            companion: None,
            used_by_cudarc: true,
            functions: &[c"cublasCreate_v2", c"cublasGemmEx"],
            version: |handle| by_property(handle, c"cublasGetProperty"),
            remedy: CUBLAS_REMEDY,
        },
        Library::CublasLt => &Entry {
            files: &["libcublasLt.so.13", "libcublasLt.so.12"],
            link: "libcublasLt.so",
            companion: None,
            used_by_cudarc: true,
            functions: &[c"cublasLtCreate", c"cublasLtMatmulAlgoGetHeuristic"],
            version: |handle| by_property(handle, c"cublasLtGetProperty"),
            remedy: CUBLAS_REMEDY,
        },
        Library::Nvrtc => &Entry {
            files: &["libnvrtc.so.13", "libnvrtc.so.12"],
            link: "libnvrtc.so",
            companion: Some("libnvrtc-builtins.so."),
            used_by_cudarc: true,
            functions: &[c"nvrtcCompileProgram", c"nvrtcGetCUBIN"],
            version: nvrtc_version,
            remedy: "Install the CUDA toolkit or NVRTC alone (pip install nvidia-cuda-nvrtc), or \
                     name its folder in EBBTIDE_LIBRARY_PATH",
        },
        Library::Nvml => &Entry {
            files: &["libnvidia-ml.so.1"],
            link: "libnvidia-ml.so",
            companion: None,
            used_by_cudarc: false,
            functions: &[c"nvmlInit_v2", c"nvmlDeviceGetComputeRunningProcesses_v3"],
            version: nvml::version,
            remedy: "It comes with the NVIDIA driver. Without it, the account cannot tell this \
                     process's memory from that of others",
        },
    }
}

const CUBLAS_REMEDY: &str = "Install the CUDA toolkit or cuBLAS alone (pip install \
                             nvidia-cublas), or name its folder in EBBTIDE_LIBRARY_PATH";

/// # Safety
///
/// `name` must take a pointer to an `int`, and return zero on success.
unsafe fn number(handle: &Handle, name: &CStr) -> Option<c_int> {
    let mut value = 0;
    // SAFETY: the caller's promise.
    let status =
        unsafe { handle.function::<unsafe extern "C" fn(*mut c_int) -> c_int>(name)?(&mut value) };
    (status == 0).then_some(value)
}

/// What the driver's `cuInit` returns, if it has one.
pub(super) fn start_driver(handle: &Handle) -> Option<c_int> {
    // SAFETY: the signature in cuda.h. The flags must be zero.
    Some(unsafe { handle.function::<unsafe extern "C" fn(c_uint) -> c_int>(c"cuInit")?(0) })
}

fn driver_version(handle: &Handle) -> Option<String> {
    // SAFETY: the signature in cuda.h.
    let code = unsafe { number(handle, c"cuDriverGetVersion") }?;
    Some(format!("{}.{}", code / 1000, code % 1000 / 10))
}

fn nccl_version(handle: &Handle) -> Option<String> {
    // SAFETY: the signature in nccl.h.
    let code = unsafe { number(handle, c"ncclGetVersion") }?;
    let (major, minor, patch) = (code / 10_000, code / 100 % 100, code % 100);
    Some(format!("{major}.{minor}.{patch}"))
}

fn by_property(handle: &Handle, name: &CStr) -> Option<String> {
    type Property = unsafe extern "C" fn(c_int, *mut c_int) -> c_int;
    let [major, minor, patch] = [0, 1, 2].map(|property| {
        let mut value = 0;
        // SAFETY: the signature in cublas_api.h and cublasLt.h.
        let status = unsafe { handle.function::<Property>(name)?(property, &mut value) };
        (status == 0).then_some(value)
    });
    Some(format!("{}.{}.{}", major?, minor?, patch?))
}

fn nvrtc_version(handle: &Handle) -> Option<String> {
    type Version = unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int;
    let (mut major, mut minor) = (0, 0);
    // SAFETY: the signature in nvrtc.h.
    let status = unsafe { handle.function::<Version>(c"nvrtcVersion")?(&mut major, &mut minor) };
    (status == 0).then(|| format!("{major}.{minor}"))
}
