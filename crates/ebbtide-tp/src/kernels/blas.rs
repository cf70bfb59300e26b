//! GEMMs through cuBLASLt. cudarc's own wrapper plans anew for each call and takes its workspace
//! from the driver's pool; this one keeps its plans, and is handed a workspace.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::c_void;

use ebbtide::cuda::{Library, load};
use ebbtide::cudarc::cublaslt::result::{self as lt, CublasError};
use ebbtide::cudarc::cublaslt::sys::{
    self, cublasLtMatmulDescAttributes_t as Description,
    cublasLtMatmulPreferenceAttributes_t as Preference, cudaDataType,
};
use ebbtide::{DType, Stream};

use super::{Gemm, WORKSPACE_BYTES, pointer};
use crate::Result;
use crate::error::During;

/// A cuBLASLt object and the function that destroys it.
struct Owned<T: Copy>(T, unsafe fn(T) -> Result<(), CublasError>);

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: this is the object's only owner.
        let _ = unsafe { self.1(self.0) };
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Shape {
    rows: usize,
    inner: usize,
    columns: usize,
    input_stride: usize,
    out_stride: usize,
    /// Of the operands' addresses. A plan made for more would fault.
    alignment: u32,
}

struct Plan {
    description: Owned<sys::cublasLtMatmulDesc_t>,
    /// The weight's, the input's and the output's.
    layouts: [Owned<sys::cublasLtMatrixLayout_t>; 3],
    algorithm: sys::cublasLtMatmulAlgo_t,
}

pub(super) struct Blas {
    plans: RefCell<HashMap<Shape, Plan>>,
    handle: Owned<sys::cublasLtHandle_t>,
    stream: Stream,
    dtype: DType,
}

impl Blas {
    pub fn new(stream: &Stream, dtype: DType) -> Result<Self> {
        load(Library::CublasLt)?;
        let runtime = stream.runtime();
        runtime.cuda_context()?.bind_to_thread().during("binding the context")?;
        let handle = runtime.charge("cuBLAS", lt::create_handle).during("cublasLtCreate")?;
        let handle = Owned(handle, lt::destroy_handle);
        Ok(Self { plans: RefCell::default(), handle, stream: stream.clone(), dtype })
    }

    /// # Safety
    /// As for [`super::Kernels::launch`].
    pub unsafe fn multiply(&self, call: Gemm) -> Result<()> {
        let stream = self.stream.cuda_stream()?;
        stream.context().bind_to_thread().during("binding the context")?;
        let Gemm { rows, inner, columns, input_stride, out_stride, .. } = call;
        let row_bytes = ((input_stride | out_stride | inner | columns) * self.dtype.size()) as u64;
        // No kernel needs rows to start on more than 16 bytes, so more there counts as full.
        let row_bytes = if row_bytes.is_multiple_of(16) { 0 } else { row_bytes };
        let alignment =
            1 << (call.input | call.weight | call.out | row_bytes | 256).trailing_zeros();
        let shape = Shape { rows, inner, columns, input_stride, out_stride, alignment };
        let kept = f32::from(call.adds);
        let run = |plan: &Plan| {
            let [weight, input, out] = plan.layouts.each_ref().map(|layout| layout.0);
            // SAFETY: the plan is for these sizes, and the caller vouches for the operands.
            let queued = unsafe {
                lt::matmul(
                    self.handle.0,
                    plan.description.0,
                    pointer(&1f32),
                    pointer(&kept),
                    call.weight as *const c_void,
                    weight,
                    call.input as *const c_void,
                    input,
                    call.out as *const c_void,
                    out,
                    call.out as *mut c_void,
                    out,
                    &plan.algorithm,
                    call.workspace as *mut c_void,
                    WORKSPACE_BYTES,
                    stream.cu_stream().cast(),
                )
            };
            queued.during("cublasLtMatmul")
        };
        match self.plans.borrow_mut().entry(shape) {
            Entry::Occupied(known) => run(known.get()),
            // A plan's first run loads its kernel.
            Entry::Vacant(new) => self
                .stream
                .runtime()
                .charge("cuBLAS", || run(new.insert(self.plan(shape).during("planning a GEMM")?))),
        }
    }

    /// cuBLASLt is column-major, so it computes the transpose: `outᵀ = weight × inputᵀ`.
    fn plan(&self, shape: Shape) -> Result<Plan, CublasError> {
        let element = match self.dtype {
            DType::BF16 => cudaDataType::CUDA_R_16BF,
            DType::F16 => cudaDataType::CUDA_R_16F,
            _ => cudaDataType::CUDA_R_32F,
        };
        let layout = |rows: usize, columns: usize, stride: usize| {
            lt::create_matrix_layout(element, rows as u64, columns as u64, stride as i64)
                .map(|layout| Owned(layout, lt::destroy_matrix_layout))
        };
        let layouts = [
            layout(shape.inner, shape.columns, shape.inner)?,
            layout(shape.inner, shape.rows, shape.input_stride)?,
            layout(shape.columns, shape.rows, shape.out_stride)?,
        ];
        let sum_in = sys::cublasComputeType_t::CUBLAS_COMPUTE_32F;
        let description = lt::create_matmul_desc(sum_in, cudaDataType::CUDA_R_32F)?;
        let description = Owned(description, lt::destroy_matmul_desc);
        let preference = Owned(lt::create_matmul_pref()?, lt::destroy_matmul_pref);
        // SAFETY: the objects are live, and each value has the size that its attribute takes.
        let found = unsafe {
            let transposed = Description::CUBLASLT_MATMUL_DESC_TRANSA;
            lt::set_matmul_desc_attribute(description.0, transposed, pointer(&1i32), 4)?;
            let workspace = Preference::CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES;
            let bytes = WORKSPACE_BYTES as u64;
            lt::set_matmul_pref_attribute(preference.0, workspace, pointer(&bytes), 8)?;
            for operand in [
                Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
                Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
                Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
                Preference::CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
            ] {
                lt::set_matmul_pref_attribute(preference.0, operand, pointer(&shape.alignment), 4)?;
            }
            let [weight, input, out] = layouts.each_ref().map(|layout| layout.0);
            let handle = self.handle.0;
            lt::get_matmul_algo_heuristic(
                handle,
                description.0,
                weight,
                input,
                out,
                out,
                preference.0,
            )?
        };
        Ok(Plan { description, layouts, algorithm: found.algo })
    }
}
