//! Compiles CUDA source to machine code.
//!
//! A driver refuses PTX from an NVRTC newer than itself, but runs a cubin from any NVRTC of its
//! major version. So PTX is made only for a GPU that NVRTC does not know.

use std::ffi::{CStr, CString};

use ebbtide::cuda::{Library, load};
use ebbtide::cudarc::nvrtc::{CompileOptions, Ptx, compile_ptx_with_opts, result, sys};

use crate::Result;
use crate::error::During;

const COMPILING: &str = "compiling the kernels";

/// What the driver can load on a GPU of this `architecture`, such as 90 for Hopper.
pub(super) fn compile(source: &str, mut options: Vec<String>, architecture: i32) -> Result<Ptx> {
    load(Library::Nvrtc)?;
    let nearest = architectures()?.into_iter().filter(|known| *known <= architecture).max();
    if nearest == Some(architecture) {
        options.push(format!("--gpu-architecture=sm_{architecture}"));
        return cubin(&CString::new(source).during(COMPILING)?, &options).map(Ptx::from_binary);
    }
    options.extend(nearest.map(|known| format!("--gpu-architecture=compute_{known}")));
    compile_ptx_with_opts(source, CompileOptions { options, ..Default::default() })
        .during(COMPILING)
}

fn architectures() -> Result<Vec<i32>> {
    let mut count = 0;
    // SAFETY: the pointer is valid for the call.
    unsafe { sys::nvrtcGetNumSupportedArchs(&mut count) }.result().during(COMPILING)?;
    let mut all = vec![0; count as usize];
    // SAFETY: there is room for as many as NVRTC has.
    unsafe { sys::nvrtcGetSupportedArchs(all.as_mut_ptr()) }.result().during(COMPILING)?;
    Ok(all)
}

struct Program(sys::nvrtcProgram);

impl Drop for Program {
    fn drop(&mut self) {
        // SAFETY: the program is live, and is not used again.
        _ = unsafe { result::destroy_program(self.0) };
    }
}

fn cubin(source: &CStr, options: &[String]) -> Result<Vec<u8>> {
    let program = Program(result::create_program(source, None).during(COMPILING)?);
    // SAFETY: the program is live, its source outlives it, and the image has the size asked for.
    unsafe {
        if let Err(error) = result::compile_program(program.0, options) {
            let log = result::get_program_log(program.0).unwrap_or_default();
            let log: Vec<u8> = log.iter().flat_map(|byte| byte.to_ne_bytes()).collect();
            let log = String::from_utf8_lossy(&log);
            return Err(format!("{error}: {}", log.trim_end_matches('\0'))).during(COMPILING);
        }
        let mut bytes = 0;
        sys::nvrtcGetCUBINSize(program.0, &mut bytes).result().during(COMPILING)?;
        let mut image = vec![0u8; bytes];
        sys::nvrtcGetCUBIN(program.0, image.as_mut_ptr().cast()).result().during(COMPILING)?;
        Ok(image)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KERNEL: &str = r#"extern "C" __global__ void nothing() {}"#;

    #[test]
    #[ignore = "needs NVRTC"]
    fn only_a_gpu_newer_than_nvrtc_gets_ptx() {
        let ptx_for = |architecture| {
            let code = compile(KERNEL, Vec::new(), architecture).unwrap();
            code.as_bytes().map(|text| String::from_utf8_lossy(text).contains(".entry nothing"))
        };
        assert_eq!([80, 90, 990].map(ptx_for), [None, None, Some(true)]);
    }

    #[test]
    #[ignore = "needs NVRTC"]
    fn an_error_has_the_compilers_own_words() {
        let error = compile("int broken = missing;", Vec::new(), 90).unwrap_err().to_string();
        assert!(error.contains("\"missing\" is undefined"), "{error}");
    }
}
