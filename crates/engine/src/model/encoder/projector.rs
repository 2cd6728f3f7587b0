//! A vision projector's file (mmproj): its settings, and its tensors outside the blocks.

use std::sync::Arc;

use shohin_backend::LayerNorm;
use shohin_formats::{BlockType, Error, ModelFile, Tensor};

use super::CHUNK_ROWS;
use super::weights::{Block, Linear, StackShape, Style};
use crate::model::keys::MetadataKeys;
use crate::model::reader::{DryRun, TensorReader, TensorSink};
use crate::model::rotation::Rotations;
use crate::{Config, Result};

/// Far above any projector's patch or group, and low enough that no product of sizes overflows.
const MAX_SIDE: usize = 64;

/// The families of projector. They are settings of one design.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProjectorKind {
    /// Qwen3.5's, and so Bonsai's. It takes a whole image of any size, and rotates its heads by each patch's place.
    Qwen,
    /// SmolVLM's. It takes square tiles of one size.
    Idefics3,
}

/// A projector's settings.
#[derive(Clone, Debug)]
pub struct VisionConfig {
    /// Its family.
    pub kind: ProjectorKind,
    /// The side of a patch, in pixels.
    pub patch_side: usize,
    /// The side of the group of patches that becomes one token, in patches.
    pub group_side: usize,
    /// The side of the square that its table of positions covers, in pixels. It is the side of an Idefics3 tile.
    pub image_side: usize,
    /// The length to which Idefics3 scales an image's longer side before it cuts the image into tiles.
    pub longest_side: usize,
    /// The width of the rows that it makes, which is the language model's.
    pub output_width: usize,
    pub(super) mean: [f32; 3],
    pub(super) deviation: [f32; 3],
    pub(super) stack: StackShape,
}

impl VisionConfig {
    fn read(file: &ModelFile) -> shohin_formats::Result<Self> {
        if file.metadata.get("general.architecture")? != Some("clip") {
            return Err(Error::NotAModel("this file is not a vision projector (mmproj)".to_owned()));
        }
        let (kind, group_key) = match file.metadata.require("clip.projector_type")? {
            "qwen3vl_merger" => (ProjectorKind::Qwen, "spatial_merge_size"),
            "idefics3" => (ProjectorKind::Idefics3, "projector.scale_factor"),
            other => {
                return Err(Error::Unsupported(format!(
                    "the projector type {other:.60?} is not supported; use a qwen3vl_merger or idefics3 one"
                )));
            }
        };
        if file.metadata.get("clip.use_gelu")? != Some(true) {
            return Err(Error::Unsupported(
                "a projector whose activation is not GELU is not supported".to_owned(),
            ));
        }
        let keys = MetadataKeys::new(&file.metadata, "clip.vision");
        let side = |key: &str, default| match keys.positive(key, default)? {
            side @ ..=MAX_SIDE => Ok(side),
            side => Err(keys.unsupported(key, side)),
        };
        let channels = |key: &str| {
            keys.require::<Vec<f32>>(key)?
                .try_into()
                .map_err(|_| keys.malformed(key, "does not have three numbers"))
        };
        let image_side = keys.positive("image_size", None)?;
        let config = Self {
            kind,
            patch_side: side("patch_size", None)?,
            group_side: side(group_key, Some(2))?,
            image_side,
            longest_side: keys.positive("preproc_image_size", Some(image_side))?,
            output_width: keys.positive("projection_dim", None)?,
            mean: channels("image_mean")?,
            deviation: channels("image_std")?,
            stack: StackShape::read(&keys, Style::Vision)?,
        };
        if !CHUNK_ROWS.is_multiple_of(config.group_patches()) {
            return Err(keys.unsupported(group_key, config.group_side));
        }
        // Idefics3 cuts pictures into tiles of this size. For Qwen it is only the size of the position table.
        let (unit, units) = match kind {
            ProjectorKind::Idefics3 => (config.token_side(), "tokens"),
            ProjectorKind::Qwen => (config.patch_side, "patches"),
        };
        if !image_side.is_multiple_of(unit) {
            return Err(keys.malformed("image_size", &format!("is not a whole number of {units}")));
        }
        Ok(config)
    }

    /// The side of the square of pixels that becomes one token.
    pub fn token_side(&self) -> usize {
        self.patch_side * self.group_side
    }

    pub(super) fn group_patches(&self) -> usize {
        self.group_side.pow(2)
    }

    /// The values in a patch.
    pub(super) fn patch_len(&self) -> usize {
        3 * self.patch_side.pow(2)
    }

    /// The side of the table of positions, in patches.
    pub(super) fn table_side(&self) -> usize {
        self.image_side / self.patch_side
    }
}

/// A projector whose tensors match its metadata. No weights have been read.
#[derive(Clone)]
pub struct Projector {
    /// Its keys and tensors.
    pub file: Arc<ModelFile>,
    /// Its settings.
    pub config: VisionConfig,
    /// In the order of loading.
    pub(super) matrices: Vec<Tensor>,
}

impl Projector {
    /// Checks `file`, and that it suits a model of this shape.
    pub fn new(file: ModelFile, model: &Config) -> Result<Self> {
        let config = VisionConfig::read(&file)?;
        let rotations = Rotations::default();
        let mut reader = TensorReader::new(&file, &rotations, config.stack.epsilon, DryRun::default());
        Ends::take(&config, &mut reader)?;
        (0..config.stack.blocks)
            .try_for_each(|index| Block::take(&config.stack, index, &mut reader).map(drop))?;
        reader.finish(&format!("a projector of {} blocks", config.stack.blocks))?;
        if config.output_width != model.width || model.is_encoder() {
            return Err(Error::NotAModel(format!(
                "the projector makes rows of {}, and the {} model's are of {}; use the projector that was published with it",
                config.output_width, model.architecture, model.width
            ))
            .into());
        }
        let DryRun(matrices) = reader.store;
        Ok(Self { file: Arc::new(file), config, matrices })
    }

    /// A little more than the memory that it takes on a device, while it encodes an image of so many tokens.
    pub fn peak_bytes(&self, tokens: usize) -> usize {
        let StackShape { width, ffn_width, .. } = self.config.stack;
        let chunk_width = 8 * width + 3 * ffn_width + self.config.output_width + self.config.patch_len();
        let floats = 3 * tokens * self.config.group_patches() * width + CHUNK_ROWS * chunk_width;
        self.file.tensor_bytes() as usize + floats * size_of::<f32>()
    }
}

/// What comes before the blocks, and after them.
pub(super) struct Ends<M, V> {
    pub patches: Linear<M, V>,
    /// A row for each patch of a square, row by row. Only the host uses it.
    pub positions: Vec<f32>,
    pub output_norm: LayerNorm<V>,
    pub merger: Merger<M, V>,
}

/// Turns a group's patches, side by side, into a token.
pub(super) enum Merger<M, V> {
    Matrix(M),
    TwoLayers([Linear<M, V>; 2]),
}

impl<M, V> Ends<M, V> {
    pub fn take(
        config: &VisionConfig,
        reader: &mut TensorReader<'_, impl TensorSink<Matrix = M, Buffer = V>>,
    ) -> Result<Self> {
        let (width, side) = (config.stack.width, config.patch_side);
        let group_width = config.group_patches() * width;
        let frames = ["v.patch_embd.weight", "v.patch_embd.weight.1"].into_iter();
        let frames = frames.take(if config.kind == ProjectorKind::Qwen { 2 } else { 1 });
        let kernels =
            frames.map(|name| reader.claim(name, &[side, side, 3, width]).cloned()).collect::<Result<_>>()?;
        let positions = reader.claim("v.position_embd.weight", &[width, config.table_side().pow(2)])?;
        Ok(Self {
            patches: Linear {
                matrix: reader.load(&patch_matrix(kernels, [config.patch_len(), width]))?,
                bias: reader.vector("v.patch_embd.bias", width)?,
            },
            positions: reader.store.values(|| Ok(positions.read_values()?))?,
            output_norm: reader.layer_norm("v.post_ln", width)?,
            merger: match config.kind {
                ProjectorKind::Idefics3 => {
                    Merger::Matrix(reader.matrix("mm.model.fc.weight", group_width, config.output_width)?)
                }
                ProjectorKind::Qwen => Merger::TwoLayers([
                    Linear::take(reader, "mm.0", group_width, group_width)?,
                    Linear::take(reader, "mm.2", group_width, config.output_width)?,
                ]),
            },
        })
    }
}

/// The sum of the kernels for each frame of a video, as a matrix. A still image fills all the frames.
fn patch_matrix(kernels: Vec<Tensor>, [columns, rows]: [usize; 2]) -> Tensor {
    let name = kernels[0].name.clone();
    Tensor::new(&name, vec![columns, rows], BlockType::F32, move |rows, out| {
        let mut sums = vec![0.0; rows.len() * columns];
        for kernel in &kernels {
            let lines = columns / kernel.columns();
            let values = kernel.values_of(rows.start * lines..rows.end * lines)?;
            sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value);
        }
        BlockType::F32.encode(&sums, out);
        Ok(())
    })
}
