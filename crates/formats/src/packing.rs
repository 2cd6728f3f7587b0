//! Chooses the type that each tensor is stored in, and converts the tensor to it.

use std::ops::Range;

use crate::block::Trits;
use crate::{BlockType, Error, ModelFile, Result, Tensor};

/// The rows of a matrix that are sampled to choose its type. Every row is still checked when it is packed.
const SAMPLED_ROWS: usize = 8;
/// The last rows of an embedding or a head are sampled too, because a fine-tune adds its tokens there.
const LAST_ROWS: usize = 512;

/// How to store a model's matrices.
#[derive(Clone, Copy, Debug, Default)]
pub struct Packing {
    /// The type to store, one of [`BlockType::ENCODABLE`]. If `None`, binary weights become Q1_0 and ternary ones
    /// Q2_0.
    pub wanted: Option<BlockType>,
    /// The type for float matrices that are not stored as `wanted`, or as Q1_0 or Q2_0. If `None`, they keep their
    /// type.
    pub fallback: Option<BlockType>,
    /// Whether to round weights that a low-bit type cannot represent, instead of failing.
    pub force: bool,
    /// Whether to choose types from all rows rather than a sample. That rules out a later [`Error::Lossy`], but reads
    /// every tensor twice.
    pub check_all_rows: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// Norms and the like: always F32.
    Vector,
    /// DeltaNet's two small matrices, which are never rounded.
    Gate,
    /// The embedding and the output head.
    Embedding,
    /// A matrix of an MTP block, which has ordinary weights even in a low-bit model.
    Mtp,
    Matrix,
}

impl ModelFile {
    /// Chooses each tensor's type from a sample of its rows. The conversion itself happens when the tensor is read.
    pub fn pack(&mut self, packing: Packing) -> Result<()> {
        let wanted = self.choose_type(packing)?;
        let mut kept = Vec::new();
        let roles: Vec<_> = self.tensors.values().map(|tensor| self.role(tensor)).collect();
        for (tensor, role) in self.tensors.values_mut().zip(roles) {
            let is_float = tensor.block_type.is_float();
            let kind = match (role, wanted) {
                (Role::Vector, _) => Some(BlockType::F32),
                (_, Some(kind))
                    if kind.is_low_bit()
                        && (role == Role::Matrix
                            || role == Role::Embedding && packing.force
                            || fits(tensor, kind, packing.rows_to_check(tensor, role))?) =>
                {
                    Some(kind)
                }
                (Role::Gate, Some(kind)) if !kind.is_float() => None,
                (Role::Embedding, Some(BlockType::Q4_0 | BlockType::Q4_1)) => Some(BlockType::Q8_0),
                (_, Some(kind)) if !kind.is_low_bit() => Some(kind),
                (Role::Gate, _) => None,
                _ => packing.fallback.filter(|_| is_float),
            };
            // No other program reads the old meanings of type 42.
            let is_old = [BlockType::Q2_0_G128, BlockType::TQ2_0_G128].contains(&tensor.block_type);
            match kind
                .or(is_old.then_some(BlockType::Q2_0))
                .filter(|kind| tensor.columns().is_multiple_of(kind.block_weights()))
            {
                Some(kind) => *tensor = converted(tensor, kind, packing.force && role != Role::Gate),
                // The large vision tower's rows of 4304 are not whole blocks, which is no news.
                None if tensor.name.starts_with("v.") => {}
                None if wanted.is_some() || kind.is_some() => {
                    kept.extend((role != Role::Gate).then_some(&tensor.name))
                }
                None => {}
            }
        }
        if let Some(first) = kept.first() {
            let more = if kept.len() > 1 { format!(" and {} more", kept.len() - 1) } else { String::new() };
            log::warn!("{first}{more} cannot take that type, and will stay as stored");
        }
        Ok(())
    }

    /// The type for the blocks' matrices. `None` if no type was asked for and they are neither binary nor ternary.
    fn choose_type(&self, packing: Packing) -> Result<Option<BlockType>> {
        let Packing { wanted, force, .. } = packing;
        let matrices = || self.tensors.values().filter(|tensor| self.role(tensor) == Role::Matrix);
        let first_lossy = |kind: BlockType| {
            let verdicts = matrices().map(|tensor| {
                Ok((!fits(tensor, kind, packing.rows_to_check(tensor, Role::Matrix))?).then_some(tensor))
            });
            verdicts.filter_map(Result::transpose).next().transpose()
        };
        let Some(kind) = wanted else {
            for kind in [BlockType::Q1_0, BlockType::Q2_0] {
                if matrices().next().is_some() && first_lossy(kind)?.is_none() {
                    return Ok(Some(kind));
                }
            }
            return Ok(None);
        };
        match kind.is_low_bit() && !force {
            true => first_lossy(kind)?.map_or(Ok(wanted), |tensor| Err(lossy_error(tensor, kind))),
            false => Ok(wanted),
        }
    }

    fn role(&self, tensor: &Tensor) -> Role {
        let name = tensor.name.as_str();
        let block = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
        let is_mtp_block =
            |(number, _): (&str, _)| self.tensors.contains_key(&format!("blk.{number}.nextn.eh_proj.weight"));
        match block {
            _ if tensor.dims.len() != 2 || tensor.rows() == 1 || name.contains("conv1d") => Role::Vector,
            _ if name.contains("position_embd") || name.starts_with("token_types") => Role::Vector,
            _ if name.contains("ssm_alpha") || name.contains("ssm_beta") => Role::Gate,
            None if ["token_embd.weight", "output.weight"].contains(&name) => Role::Embedding,
            Some(block) if is_mtp_block(block) => Role::Mtp,
            _ => Role::Matrix,
        }
    }
}

impl Packing {
    fn rows_to_check(self, tensor: &Tensor, role: Role) -> Vec<Range<usize>> {
        if self.check_all_rows {
            return tensor.row_chunks().collect();
        }
        let rows = tensor.rows();
        let spread = (0..rows).step_by(rows.div_ceil(SAMPLED_ROWS)).map(|row| row..row + 1);
        spread.chain((role == Role::Embedding).then(|| rows.saturating_sub(LAST_ROWS)..rows)).collect()
    }
}

/// Whether these rows can be packed in a low-bit type without loss.
fn fits(tensor: &Tensor, kind: BlockType, chunks: Vec<Range<usize>>) -> Result<bool> {
    for rows in chunks {
        let mut out = vec![0; rows.len() * kind.bytes(tensor.columns())];
        if !tensor.columns().is_multiple_of(kind.block_weights())
            || !pack_exactly(tensor, rows, kind, &mut out)?
        {
            return Ok(false);
        }
    }
    Ok(true)
}

fn pack_exactly(tensor: &Tensor, rows: Range<usize>, kind: BlockType, out: &mut [u8]) -> Result<bool> {
    let trits = match tensor.block_type.is_low_bit() {
        true => Some(Trits::of_blocks(tensor.block_type, &tensor.bytes_of(rows)?)),
        false => Trits::of_values(&tensor.values_of(rows)?),
    };
    match trits {
        Some(trits) if !trits.are_finite() => Err(tensor.not_finite()),
        trits => Ok(trits.is_some_and(|trits| trits.pack_exactly(kind, out))),
    }
}

fn lossy_error(tensor: &Tensor, kind: BlockType) -> Error {
    let (nature, levels) =
        if kind == BlockType::Q1_0 { ("binary", "-d or +d") } else { ("ternary", "-d, 0 or +d") };
    Error::Lossy(format!(
        "tensor {} is not {nature}: {kind} holds only {levels}, with one half-precision d for every {} weights, and rounding a \
         model to that ruins it; choose a wider type such as q8_0",
        tensor.name,
        kind.block_weights()
    ))
}

/// Wraps `tensor` so that its rows are read as `kind`.
pub(crate) fn converted(tensor: &Tensor, kind: BlockType, force: bool) -> Tensor {
    let source = tensor.clone();
    Tensor::new(&tensor.name, tensor.dims.clone(), kind, move |rows, out| {
        if kind.is_low_bit() && pack_exactly(&source, rows.clone(), kind, out)? {
            return Ok(());
        } else if kind.is_low_bit() && !force {
            return Err(lossy_error(&source, kind));
        } else if kind == source.block_type && !kind.is_float() {
            return source.bytes_of(rows).map(|bytes| out.copy_from_slice(&bytes));
        }
        let values = source.values_of(rows)?;
        let is_narrow = ![BlockType::F32, BlockType::BF16].contains(&kind);
        if is_narrow && values.iter().fold(false, |any, value| any | (value.abs() > half::f16::MAX.to_f32()))
        {
            return Err(Error::Unsupported(format!(
                "tensor {} has a value too large for {kind}; use bf16 or f32",
                source.name
            )));
        }
        kind.encode(&values, out);
        Ok(())
    })
}
