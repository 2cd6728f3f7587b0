//! Turns safetensors into weights. Most are plain floats. A quantised MLX matrix is three tensors, with `weight =
//! scale * code + bias`.

use std::collections::BTreeMap;

use half::f16;
use safetensors::Dtype;
use serde::Deserialize;

use super::config::Config;
use super::keys::parse_key;
use super::names;
use super::rotation::Rotation;
use super::safetensors::RawTensor;
use super::weights::Weights;
use crate::region::Region;
use crate::{BlockType, Error, IntegerTensor, Result, Tensor};

const GROUP: usize = 128;

#[derive(Deserialize)]
struct Quantization {
    bits: usize,
    group_size: usize,
}

/// One of a Bonsai 2 pack's `modules`.
#[derive(Deserialize)]
struct Module {
    path: String,
    /// The Hadamard block size, or 0 if the module is not rotated.
    block: usize,
}

pub fn assemble(all: Vec<RawTensor>, config: &Config) -> Result<Weights> {
    let mut raws = BTreeMap::new();
    for raw in all.into_iter().filter_map(|raw| Some(RawTensor { name: names::canonical(&raw.name)?, ..raw }))
    {
        if let Some(duplicate) = raws.insert(raw.name.clone(), raw) {
            return Err(Error::Malformed(format!("two tensors are named {}", duplicate.name)));
        }
    }
    let mut weights = Weights { rotation: take_rotation(&mut raws, config)?, ..Weights::default() };
    weights.integers.extend(raws.remove("model.d2t").map(draft_tokens).transpose()?);
    let packed = raws
        .iter()
        .filter(|(_, raw)| raw.dtype == Dtype::U32)
        .filter_map(|(name, _)| name.strip_suffix(".weight"));
    for module in Vec::from_iter(packed.map(str::to_owned)) {
        let mut take = |part: &str| {
            raws.remove(&format!("{module}.{part}"))
                .ok_or_else(|| Error::Malformed(format!("tensor {module}.{part} is missing")))
        };
        weights.add(unpacked(
            take("weight")?,
            take("scales")?.into_floats()?,
            take("biases")?.into_floats()?,
            config,
        )?)?;
    }
    raws.into_values().try_for_each(|raw| weights.add(raw.into_floats()?))?;
    Ok(weights)
}

/// Presents an MLX matrix as Q1_0 or PQ2_0. The codes are the same, and only the scales need to be interleaved.
fn unpacked(
    RawTensor { name, dims, region, .. }: RawTensor,
    scales: Tensor,
    biases: Tensor,
    config: &Config,
) -> Result<Tensor> {
    let given = [&config.json["quantization"], &config.json["quantization_config"]]
        .into_iter()
        .find(|json| json.is_object());
    let missing =
        || Error::Malformed(format!("tensor {name} is packed, and config.json has no quantization"));
    let (kind, bits) = match parse_key("quantization", given.ok_or_else(missing)?)? {
        Quantization { bits: 1, group_size: GROUP } => (BlockType::Q1_0, 1),
        Quantization { bits: 2, group_size: GROUP } => (BlockType::PQ2_0, 2),
        Quantization { bits, group_size } => {
            return Err(Error::Unsupported(format!(
                "MLX packs of {bits} bits in groups of {group_size} are not supported; use one of 1 or 2 bits in groups of {GROUP}, or the unpacked model"
            )));
        }
    };
    let groups = scales.columns();
    let rows = scales.rows();
    let group_bytes = GROUP * bits / 8;
    if dims != [groups * group_bytes / 4, rows] || biases.dims != scales.dims {
        return Err(Error::Malformed(format!(
            "tensor {name} and its scales do not have the shapes of {bits} bits in groups of {GROUP}"
        )));
    }
    Ok(Tensor::new(&name.clone(), vec![groups * GROUP, rows], kind, move |rows, out| {
        let codes =
            region.to_vec(rows.start * groups * group_bytes, rows.len() * groups * group_bytes, &name)?;
        let factors = scales.values_of(rows.clone())?.into_iter().zip(biases.values_of(rows)?);
        for ((block, codes), (scale, bias)) in
            out.chunks_mut(kind.block_bytes()).zip(codes.chunks(group_bytes)).zip(factors)
        {
            let step = f16::from_f32(-bias);
            if step.to_f32() * (2 / bits) as f32 != scale || step.to_f32() != -bias {
                return Err(Error::Unsupported(format!(
                    "tensor {name} has a group with the scale {scale} and the bias {bias}, which is not binary or ternary; convert the model that this pack was made from"
                )));
            }
            block[..2].copy_from_slice(&step.to_le_bytes());
            block[2..].copy_from_slice(codes);
        }
        Ok(())
    }))
}

fn take_rotation(raws: &mut BTreeMap<String, RawTensor>, config: &Config) -> Result<Option<Rotation>> {
    let modules: Option<Vec<Module>> = parse_key("modules", &config.json["modules"])?;
    let mut rotation = Rotation::default();
    for Module { path, block } in modules.into_iter().flatten().filter(|module| module.block > 0) {
        let Some(module) = names::canonical(&path) else { continue };
        let signs = raws
            .remove(&format!("{module}.signs"))
            .ok_or_else(|| Error::Malformed(format!("tensor {module}.signs is missing")))?;
        let signs = signs.into_floats()?.read_values()?;
        if *rotation.signs.entry(signs.len()).or_insert(signs.clone()) != signs
            || ![0, block].contains(&rotation.block)
        {
            return Err(Error::Unsupported(format!(
                "{module} is rotated otherwise than the others of its width, which GGUF cannot say"
            )));
        }
        rotation.block = block;
        rotation.names.insert(format!("{module}.weight"));
    }
    Ok((rotation.block > 0).then_some(rotation))
}

/// Converts a pruned drafter's token map. A checkpoint stores each token id minus its row index, and GGUF the id.
fn draft_tokens(RawTensor { name, dtype, dims, region }: RawTensor) -> Result<IntegerTensor> {
    let value_bytes = match dtype {
        Dtype::I64 => 8,
        Dtype::I32 => 4,
        _ => return Err(Error::Malformed(format!("tensor {name} has the type {dtype}"))),
    };
    let offsets = IntegerTensor { name: "d2t".to_owned(), dims, value_bytes, region };
    let tokens = offsets
        .read_values()?
        .into_iter()
        .zip(0..)
        .flat_map(|(offset, row)| offset.wrapping_add(row).to_le_bytes());
    Ok(IntegerTensor { value_bytes: 8, region: Region::Memory(tokens.collect()), ..offsets })
}
