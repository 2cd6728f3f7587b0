//! Which type each tensor gets.

use std::ops::Range;

use crate::block::Trits;
use crate::{BlockType, Error, ModelFile, Result, Tensor};

/// The rows of a matrix from which it is judged. Every row is checked when it is packed.
const SAMPLED_ROWS: usize = 8;
/// A table is judged from its last rows too, where a fine-tune adds its tokens.
const LAST_ROWS: usize = 512;

/// How to store a model's matrices.
#[derive(Clone, Copy, Debug, Default)]
pub struct Packing {
    /// One of [`BlockType::ENCODABLE`]. With none, binary weights become Q1_0 and ternary ones Q2_0.
    pub wanted: Option<BlockType>,
    /// What other floats become if nothing is wanted. With none, they stay.
    pub otherwise: Option<BlockType>,
    /// Whether to round to a low-bit type what does not fit it.
    pub forces: bool,
    /// Whether to judge tensors from all their rows, which rules out a later [`Error::Misfit`] but reads them twice.
    pub is_thorough: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    /// Norms and the like: always F32.
    Vector,
    /// DeltaNet's two small matrices, which are never rounded.
    Gate,
    /// The embedding and the output head.
    Table,
    /// Of an MTP block, which has ordinary weights even in a low-bit model.
    Draft,
    Matrix,
}

impl ModelFile {
    /// Has the tensors converted as they are read. It reads a few rows of each, to see what its weights are.
    pub fn pack(&mut self, packing: Packing) -> Result<()> {
        let (wanted, mut kept) = (self.choose_type(packing)?, Vec::new());
        let roles: Vec<_> = self.tensors.values().map(|tensor| self.role(tensor)).collect();
        for (tensor, role) in self.tensors.values_mut().zip(roles) {
            let is_float = tensor.block_type.is_float();
            let kind = match (role, wanted) {
                (Role::Vector, _) => Some(BlockType::F32),
                (_, Some(kind))
                    if kind.is_low_bit()
                        && (role == Role::Matrix
                            || role == Role::Table && packing.forces
                            || fits(tensor, kind, packing.rows_to_judge(tensor, role))?) =>
                {
                    Some(kind)
                }
                (Role::Gate, Some(kind)) if !kind.is_float() => None,
                (Role::Table, Some(BlockType::Q4_0 | BlockType::Q4_1)) => Some(BlockType::Q8_0),
                (_, Some(kind)) if !kind.is_low_bit() => Some(kind),
                (Role::Gate, _) => None,
                _ => packing.otherwise.filter(|_| is_float),
            };
            // No other program reads the old meanings of type 42.
            let is_old = [BlockType::Q2_0_G128, BlockType::TQ2_0_G128].contains(&tensor.block_type);
            match kind
                .or(is_old.then_some(BlockType::Q2_0))
                .filter(|kind| tensor.columns().is_multiple_of(kind.block_weights()))
            {
                Some(kind) => *tensor = converted(tensor, kind, packing.forces && role != Role::Gate),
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

    /// That of the blocks' matrices, unless they are to stay or be treated as ordinary floats.
    fn choose_type(&self, packing: Packing) -> Result<Option<BlockType>> {
        let Packing { wanted, forces, .. } = packing;
        let matrices = || self.tensors.values().filter(|tensor| self.role(tensor) == Role::Matrix);
        let first_misfit = |kind: BlockType| {
            let verdicts = matrices().map(|tensor| {
                Ok((!fits(tensor, kind, packing.rows_to_judge(tensor, Role::Matrix))?).then_some(tensor))
            });
            verdicts.filter_map(Result::transpose).next().transpose()
        };
        let Some(kind) = wanted else {
            for kind in [BlockType::Q1_0, BlockType::Q2_0] {
                if matrices().next().is_some() && first_misfit(kind)?.is_none() {
                    return Ok(Some(kind));
                }
            }
            return Ok(None);
        };
        match kind.is_low_bit() && !forces {
            true => first_misfit(kind)?.map_or(Ok(wanted), |tensor| Err(misfit(tensor, kind))),
            false => Ok(wanted),
        }
    }

    fn role(&self, tensor: &Tensor) -> Role {
        let name = tensor.name.as_str();
        let block = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
        let is_drafter_s =
            |(number, _): (&str, _)| self.tensors.contains_key(&format!("blk.{number}.nextn.eh_proj.weight"));
        match block {
            _ if tensor.dims.len() != 2 || tensor.rows() == 1 || name.contains("conv1d") => Role::Vector,
            _ if name.contains("ssm_alpha") || name.contains("ssm_beta") => Role::Gate,
            None if ["token_embd.weight", "output.weight"].contains(&name) => Role::Table,
            Some(block) if is_drafter_s(block) => Role::Draft,
            _ => Role::Matrix,
        }
    }
}

impl Packing {
    fn rows_to_judge(self, tensor: &Tensor, role: Role) -> Vec<Range<usize>> {
        if self.is_thorough {
            return tensor.pieces().collect();
        }
        let rows = tensor.rows();
        let spread = (0..rows).step_by(rows.div_ceil(SAMPLED_ROWS)).map(|row| row..row + 1);
        spread.chain((role == Role::Table).then(|| rows.saturating_sub(LAST_ROWS)..rows)).collect()
    }
}

/// Whether these rows can be packed in a low-bit type without loss.
fn fits(tensor: &Tensor, kind: BlockType, pieces: Vec<Range<usize>>) -> Result<bool> {
    for rows in pieces {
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

fn misfit(tensor: &Tensor, kind: BlockType) -> Error {
    let (nature, levels) =
        if kind == BlockType::Q1_0 { ("binary", "-d or +d") } else { ("ternary", "-d, 0 or +d") };
    Error::Misfit(format!(
        "tensor {} is not {nature}: {kind} holds only {levels}, with one half-precision d for every {} weights, and rounding a \
         model to that ruins it; choose a wider type such as q8_0, or convert with --force",
        tensor.name,
        kind.block_weights()
    ))
}

pub(crate) fn converted(tensor: &Tensor, kind: BlockType, forces: bool) -> Tensor {
    let source = tensor.clone();
    Tensor::new(&tensor.name, tensor.dims.clone(), kind, move |rows, out| {
        if kind.is_low_bit() && pack_exactly(&source, rows.clone(), kind, out)? {
            return Ok(());
        } else if kind.is_low_bit() && !forces {
            return Err(misfit(&source, kind));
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
