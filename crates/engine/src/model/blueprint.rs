//! From a file to a model.

use std::collections::BTreeMap;

use shohin_backend::{Backend, Norm};
use shohin_formats::{Error, ModelFile, Tensor};

use super::transformer::Transformer;
use super::weights::{Source, Weights};
use super::{Config, KvMeter, Model, ModelInfo, config};
use crate::Result;

const ROPE_DIVISORS: &str = "rope_freqs.weight";

/// A file that holds exactly the tensors its metadata calls for. Making one reads no weights, so a bad
/// file is refused at once, and every size has been borne out before anything is allocated.
pub struct Blueprint<'a> {
    file: &'a ModelFile,
    /// The model's shape.
    pub config: Config,
}

impl<'a> Blueprint<'a> {
    /// Checks `file`.
    pub fn new(file: &'a ModelFile) -> Result<Self> {
        let config = Config::read(file)?;
        let mut unclaimed =
            Checker(file.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor)).collect());
        Weights::take(&config, &mut unclaimed)?;
        if file.tensors.contains_key(ROPE_DIVISORS) {
            unclaimed.claim(ROPE_DIVISORS, &[config.rope.dimensions / 2])?;
        }
        if let Some(name) = unclaimed.0.keys().next() {
            return Err(Error::Unsupported(format!(
                "tensor {name} has no place in a {} model of {} blocks, and ignoring it would change the output; \
                 use a model without it",
                config.architecture, config.attention.layers
            ))
            .into());
        }
        Ok(Self { file, config })
    }

    /// Checks a file that is to draft for another.
    pub fn for_drafter(file: &'a ModelFile) -> Result<Self> {
        if config::is_attached_drafter(file) {
            let fault =
                "MTP, DFlash, DSpark and EAGLE drafters are not supported; use a small ordinary model";
            return Err(Error::Unsupported(fault.to_owned()).into());
        }
        Self::new(file)
    }

    /// Loads the weights. A sequence may then hold `context` tokens, and a step `step_rows`.
    pub fn load<B: Backend>(
        self,
        mut backend: B,
        context: usize,
        step_rows: usize,
    ) -> Result<Box<dyn Model>> {
        let Self { file, config } = self;
        let weights = Weights::take(
            &config,
            &mut Loader { file, backend: &mut backend, epsilon: config.norm_epsilon },
        )?;
        let divisors = file.tensors.get(ROPE_DIVISORS).map(Tensor::read_values).transpose()?;
        let angles = config.rope.angles(divisors.as_deref());
        let info = ModelInfo {
            config,
            device: backend.describe(),
            context,
            step_rows,
            parameters: file.weights(),
            weight_bytes: weights.matrices().map(B::matrix_bytes).sum(),
            streamed_bytes: weights.streamed().map(B::matrix_bytes).sum(),
            kv_meter: KvMeter::default(),
        };
        Ok(Box::new(Transformer::new(backend, info, weights, angles)?))
    }
}

/// The tensors that nothing has asked for yet.
struct Checker<'a>(BTreeMap<&'a str, &'a Tensor>);

impl Checker<'_> {
    fn claim(&mut self, name: &str, dims: &[usize]) -> Result<()> {
        let fault = match self.0.remove(name) {
            Some(tensor) if tensor.dims == dims => return Ok(()),
            Some(tensor) => format!(
                "tensor {name} has the shape {:?}, where the metadata calls for {dims:?}",
                tensor.dims
            ),
            None => format!("tensor {name} is missing"),
        };
        Err(Error::Malformed(fault).into())
    }
}

impl Source for Checker<'_> {
    type Matrix = ();
    type Norm = ();

    fn matrix(&mut self, name: &str, columns: usize, rows: usize) -> Result<()> {
        self.claim(name, &[columns, rows])
    }

    fn norm(&mut self, name: &str, width: usize) -> Result<()> {
        self.claim(name, &[width])
    }
}

struct Loader<'a, B> {
    file: &'a ModelFile,
    backend: &'a mut B,
    epsilon: f32,
}

impl<B: Backend> Source for Loader<'_, B> {
    type Matrix = B::Matrix;
    type Norm = Norm<B>;

    fn matrix(&mut self, name: &str, _columns: usize, _rows: usize) -> Result<B::Matrix> {
        Ok(self.backend.load_matrix(&self.file.tensors[name])?)
    }

    fn norm(&mut self, name: &str, width: usize) -> Result<Norm<B>> {
        let mut weight = self.backend.new_buffer(1, width)?;
        self.backend.write(&self.file.tensors[name].read_values()?, &mut weight);
        Ok(Norm { weight, epsilon: self.epsilon })
    }
}
