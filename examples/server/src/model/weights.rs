//! Reads one rank's share of each weight.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use candle_core::safetensors::MmapedSafetensors;
use candle_core::{DType, Device, Tensor};
use ebbtide_candle::Collectives;

pub struct Weights<'a> {
    files: MmapedSafetensors,
    dtype: DType,
    ranks: &'a Collectives,
}

impl<'a> Weights<'a> {
    pub fn open(folder: &Path, dtype: DType, ranks: &'a Collectives) -> Result<Self> {
        let mut paths = Vec::new();
        for entry in folder.read_dir()? {
            let path = entry?.path();
            paths.extend(path.extension().is_some_and(|end| end == "safetensors").then_some(path));
        }
        ensure!(!paths.is_empty(), "{} has no .safetensors file", folder.display());
        paths.sort();
        // SAFETY: the files must not change while the model loads. They are unmapped after that.
        let files = unsafe { MmapedSafetensors::multi(&paths) }?;
        Ok(Self { files, dtype, ranks })
    }

    pub fn whole(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.place(&self.read(name, shape)?)
    }

    /// This rank's share along `dim`. Zeros pad a size that the ranks do not divide.
    pub fn share(&self, name: &str, shape: [usize; 2], dim: usize) -> Result<Tensor> {
        let each = shape[dim].div_ceil(self.ranks.world());
        let padding = each * self.ranks.world() - shape[dim];
        let padded = self.read(name, &shape)?.pad_with_zeros(dim, 0, padding)?;
        // Without the copy, a view would take all of its storage to the device.
        self.place(&padded.narrow(dim, each * self.ranks.rank(), each)?.force_contiguous()?)
    }

    fn read(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        let name = format!("{name}.weight");
        let tensor = self.files.load(&name, &Device::Cpu).context("cannot read the weights")?;
        let (found, dtype) = (tensor.dims(), tensor.dtype());
        ensure!(found == shape, "{name} has shape {found:?}, but config.json implies {shape:?}");
        ensure!(dtype.is_float() && dtype.size_in_bytes() >= 2, "{name} is quantised ({dtype:?})");
        Ok(tensor)
    }

    fn place(&self, tensor: &Tensor) -> Result<Tensor> {
        Ok(tensor.to_dtype(self.dtype)?.to_device(self.ranks.device())?)
    }
}
