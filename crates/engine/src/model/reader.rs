//! Reads tensors from a file. The code that lists a model's tensors runs twice: once to check the file, and once to
//! load it.

use std::collections::{BTreeMap, BTreeSet};

use shohin_backend::{Backend, LayerNorm, Norm};
use shohin_formats::{Error, ModelFile, Tensor};

use super::rotation::Rotations;
use crate::Result;

/// The destination of the tensors that are read.
pub trait TensorSink {
    type Matrix;
    type Buffer;

    fn matrix(&mut self, tensor: &Tensor, is_rotated: bool) -> Result<Self::Matrix>;
    /// Rows of `width` values.
    fn buffer(&mut self, width: usize, read: impl FnOnce() -> Result<Vec<f32>>) -> Result<Self::Buffer>;
    /// Something that stays on the host.
    fn values<T>(&mut self, read: impl FnOnce() -> Result<Vec<T>>) -> Result<Vec<T>>;
}

/// Reads no data, for checking a file. It lists the matrices, in the order in which they will be loaded.
#[derive(Default)]
pub struct DryRun(pub Vec<Tensor>);

impl TensorSink for DryRun {
    type Matrix = ();
    type Buffer = ();

    fn matrix(&mut self, tensor: &Tensor, _: bool) -> Result<()> {
        self.0.push(tensor.clone());
        Ok(())
    }

    fn buffer(&mut self, _: usize, _: impl FnOnce() -> Result<Vec<f32>>) -> Result<()> {
        Ok(())
    }

    fn values<T>(&mut self, _: impl FnOnce() -> Result<Vec<T>>) -> Result<Vec<T>> {
        Ok(Vec::new())
    }
}

/// Loads one file's tensors onto a device, and counts the matrices.
pub struct DeviceSink<'a, B: Backend> {
    pub backend: &'a mut B,
    rotations: BTreeMap<usize, B::Rotation>,
    pub matrix_bytes: usize,
}

impl<'a, B: Backend> DeviceSink<'a, B> {
    pub fn new(backend: &'a mut B, rotations: &Rotations) -> Result<Self> {
        let rotations = (rotations.signs.iter())
            .map(|(&width, signs)| Ok((width, backend.new_rotation(rotations.block, signs)?)))
            .collect::<Result<_>>()?;
        Ok(Self { backend, rotations, matrix_bytes: 0 })
    }
}

impl<B: Backend> TensorSink for DeviceSink<'_, B> {
    type Matrix = B::Matrix;
    type Buffer = B::Buffer;

    fn matrix(&mut self, tensor: &Tensor, is_rotated: bool) -> Result<B::Matrix> {
        let matrix =
            self.backend.load_matrix(tensor, is_rotated.then(|| &self.rotations[&tensor.columns()]))?;
        self.matrix_bytes += B::matrix_bytes(&matrix);
        Ok(matrix)
    }

    fn buffer(&mut self, width: usize, read: impl FnOnce() -> Result<Vec<f32>>) -> Result<B::Buffer> {
        let values = read()?;
        let mut buffer = self.backend.new_buffer(values.len() / width, width)?;
        self.backend.write(&values, &mut buffer);
        Ok(buffer)
    }

    fn values<T>(&mut self, read: impl FnOnce() -> Result<Vec<T>>) -> Result<Vec<T>> {
        read()
    }
}

/// Hands out a file's tensors, checks the shape of each, and tracks which are unclaimed.
pub struct TensorReader<'a, S> {
    pub file: &'a ModelFile,
    pub rotations: &'a Rotations,
    pub store: S,
    unclaimed: BTreeSet<&'a str>,
    epsilon: f32,
}

impl<'a, S: TensorSink> TensorReader<'a, S> {
    /// `epsilon` is for the norms.
    pub fn new(file: &'a ModelFile, rotations: &'a Rotations, epsilon: f32, store: S) -> Self {
        let unclaimed = file.tensors.keys().chain(file.integers.keys()).map(String::as_str).collect();
        Self { file, rotations, store, unclaimed, epsilon }
    }

    pub fn has(&self, name: &str) -> bool {
        self.file.tensors.contains_key(name)
    }

    /// Returns the tensor `name`, which must have `dims`. A last dimension of 1 is optional, since writers differ.
    pub fn claim(&mut self, name: &str, dims: &[usize]) -> Result<&'a Tensor> {
        self.unclaimed.remove(name);
        let fault = match self.file.tensors.get(name) {
            Some(tensor) if tensor.dims == dims || Some(&tensor.dims[..]) == dims.strip_suffix(&[1]) => {
                return Ok(tensor);
            }
            Some(tensor) => format!(
                "tensor {name} has the shape {:?}, where the metadata calls for {dims:?}",
                tensor.dims
            ),
            None => format!("tensor {name} is missing"),
        };
        Err(Error::Malformed(fault).into())
    }

    pub fn unclaimed(&self) -> impl Iterator<Item = &'a str> {
        self.unclaimed.iter().copied()
    }

    /// Marks tensors as claimed without reading them.
    pub fn skip(&mut self, is_skipped: impl Fn(&str) -> bool) {
        self.unclaimed.retain(|name| !is_skipped(name));
    }

    /// A matrix that has been claimed, or some rows of one.
    pub fn load(&mut self, tensor: &Tensor) -> Result<S::Matrix> {
        self.store.matrix(tensor, self.rotations.covers(&tensor.name))
    }

    pub fn matrix(&mut self, name: &str, columns: usize, rows: usize) -> Result<S::Matrix> {
        let tensor = self.claim(name, &[columns, rows])?;
        self.load(tensor)
    }

    pub fn vector(&mut self, name: &str, width: usize) -> Result<S::Buffer> {
        let tensor = self.claim(name, &[width])?;
        self.store.buffer(width, || Ok(tensor.read_values()?))
    }

    pub fn norm(&mut self, name: &str, width: usize) -> Result<Norm<S::Buffer>> {
        Ok(Norm { weight: self.vector(name, width)?, epsilon: self.epsilon })
    }

    /// `name` lacks the final `.weight` or `.bias`.
    pub fn layer_norm(&mut self, name: &str, width: usize) -> Result<LayerNorm<S::Buffer>> {
        Ok(LayerNorm {
            weight: self.vector(&format!("{name}.weight"), width)?,
            bias: self.vector(&format!("{name}.bias"), width)?,
            epsilon: self.epsilon,
        })
    }

    /// Refuses the file if any tensor is unclaimed. `what` describes the model in the error.
    pub fn finish(&self, what: &str) -> Result<()> {
        let Some(name) = self.unclaimed.first() else { return Ok(()) };
        let fault = format!(
            "tensor {name} has no place in {what}, and ignoring it would change the result; use a file without it"
        );
        Err(Error::Unsupported(fault).into())
    }
}
