//! One quantised matrix: `weight = (code - zero point) * scale`, in blocks of 128.

use std::ops::Range;

use half::f16;
use rten_onnx::onnx::NodeProto;

use super::graph::{Graph, Initialiser};
use crate::region::Region;
use crate::{BlockType, Error, Result, Tensor};

const BLOCK: usize = 128;
/// The zero point of a node that specifies none.
const DEFAULT_ZERO_POINT: u8 = 2;

pub struct QuantisedMatrix {
    name: String,
    /// Q1_0 if the codes are sign bits, which the graph expands through a table. Otherwise PQ2_0.
    kind: BlockType,
    codes: Region,
    /// One row of scales for each row of the matrix.
    scales: Tensor,
    /// The packed zero points, and the number of bits in each.
    zero_points: Option<(Region, usize)>,
}

fn attribute(node: &NodeProto, name: &str) -> Option<usize> {
    node.attribute.iter().find(|attribute| attribute.name.as_deref() == Some(name))?.i?.try_into().ok()
}

impl QuantisedMatrix {
    pub fn of_matmul(graph: &Graph, node: &NodeProto, name: &str) -> Result<Self> {
        let bits = attribute(node, "bits").unwrap_or(4);
        let block = attribute(node, "block_size").unwrap_or(0);
        if (bits, block) != (2, BLOCK) || node.input.iter().skip(4).any(|input| !input.is_empty()) {
            return Err(Error::Unsupported(format!(
                "{name} has {bits} bits in blocks of {block}, and only 2 in blocks of {BLOCK}, with no bias, are supported; use the export named model_q2 or model_q1"
            )));
        }
        let matrix = Self::new(graph, node, name, attribute(node, "K").unwrap_or(0), [1, 2, 3])?;
        match attribute(node, "N") {
            Some(rows) if rows == matrix.scales.rows() => Ok(matrix),
            _ => Err(Error::Malformed(format!("the scales of {name} are not those of its node's N"))),
        }
    }

    /// Reads a quantised embedding. Its node declares 4 bits, but the graph widens them from stored codes of 1 or 2
    /// bits.
    pub fn of_gather(graph: &Graph, node: &NodeProto, name: &str, columns: usize) -> Result<Self> {
        Self::new(graph, node, name, columns, [0, 2, 3])
    }

    /// `codes`, `scales` and `zero_points` are indices into the node's inputs.
    fn new(
        graph: &Graph,
        node: &NodeProto,
        name: &str,
        columns: usize,
        [codes, scales, zero_points]: [usize; 3],
    ) -> Result<Self> {
        let input = |index: usize| node.input.get(index).map_or("", String::as_str);
        let misshapen = |part: &str| {
            Error::Malformed(format!(
                "the {part} of {name} do not have the size of 1 or 2 bits in blocks of {BLOCK}"
            ))
        };
        if columns == 0 || !columns.is_multiple_of(BLOCK) {
            return Err(misshapen("rows"));
        }
        let scales = graph.floats(input(scales), Some(columns / BLOCK))?;
        let blocks = scales.columns();
        let rows = scales.rows();
        let is_data = |name: &str, found: &Initialiser| found.is_bytes() && !name.contains("_lut");
        let source = |index: usize, sizes: [usize; 2], part: &str| {
            let (_, found) = graph
                .source(input(index), |name, found| is_data(name, found) && sizes.contains(&found.bytes))
                .ok_or_else(|| misshapen(part))?;
            Ok((found.region.clone(), found.bytes == sizes[0]))
        };
        let (codes, are_signs) = source(codes, [rows * columns / 8, rows * columns / 4], "codes")?;
        // A short row's zero points fill one byte at either width, so the node's own width is tried first.
        let is_product = attribute(node, "bits") == Some(2);
        let widths = if is_product { [2, 4] } else { [4, 2] };
        let zero_points = (!input(zero_points).is_empty() && (is_product || !are_signs)).then(|| {
            let (region, is_first) = source(
                zero_points,
                widths.map(|bits: usize| rows * (blocks * bits).div_ceil(8)),
                "zero points",
            )?;
            Ok((region, widths[usize::from(!is_first)]))
        });
        Ok(Self {
            name: name.to_owned(),
            kind: if are_signs { BlockType::Q1_0 } else { BlockType::PQ2_0 },
            codes,
            scales,
            zero_points: zero_points.transpose()?,
        })
    }

    /// Whether any scale would be rounded by storing it as f16.
    pub fn has_rounded_scales(&self) -> Result<bool> {
        for rows in self.scales.row_chunks().filter(|_| self.scales.block_type != BlockType::F16) {
            if self.scales.values_of(rows)?.into_iter().any(|scale| f16::from_f32(scale).to_f32() != scale) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub fn into_tensor(self) -> Tensor {
        let dims = vec![self.scales.columns() * BLOCK, self.scales.rows()];
        Tensor::new(&self.name.clone(), dims, self.kind, move |rows, out| self.read(rows, out))
    }

    fn read(&self, rows: Range<usize>, out: &mut [u8]) -> Result<()> {
        let blocks = self.scales.columns();
        let code_bytes = self.kind.block_bytes() - 2;
        let read = |region: &Region, row_bytes: usize| {
            region.to_vec(rows.start * row_bytes, rows.len() * row_bytes, &self.name)
        };
        let codes = read(&self.codes, blocks * code_bytes)?;
        let scales = self.scales.values_of(rows.clone())?;
        let zero_points = self
            .zero_points
            .as_ref()
            .map(|(region, bits)| Ok((read(region, (blocks * bits).div_ceil(8))?, *bits)))
            .transpose()?;
        for (index, (block, codes)) in
            out.chunks_mut(self.kind.block_bytes()).zip(codes.chunks(code_bytes)).enumerate()
        {
            block[..2].copy_from_slice(&f16::from_f32(scales[index]).to_le_bytes());
            block[2..].copy_from_slice(codes);
            let zero_point = zero_points.as_ref().map_or(DEFAULT_ZERO_POINT, |(bytes, bits)| {
                let bit = index / blocks * (blocks * bits).next_multiple_of(8) + index % blocks * bits;
                bytes[bit / 8] >> (bit % 8) & ((1 << bits) - 1)
            });
            // The graph widens sign bits to the codes 1 and 3.
            let is_centred = if self.kind == BlockType::Q1_0 {
                zero_point == 2
            } else {
                centre(&mut block[2..], zero_point)
            };
            if !is_centred {
                return Err(Error::Unsupported(format!(
                    "tensor {} has a code more than 1 from its zero point of {zero_point}, so it is not binary or ternary; convert the model that it was exported from",
                    self.name
                )));
            }
        }
        Ok(())
    }
}

/// Moves the zero point to 1, and says whether every code was within 1 of it.
fn centre(codes: &mut [u8], zero_point: u8) -> bool {
    const ONES: u8 = 0x55;
    let mut strays = 0;
    for byte in codes {
        let high = *byte >> 1 & ONES;
        let low = *byte & ONES;
        strays |= match zero_point {
            0 => high,
            1 => high & low,
            2 => !(high | low) & ONES,
            3 => !high & ONES,
            _ => ONES,
        };
        *byte = byte.wrapping_add(ONES).wrapping_sub(zero_point.wrapping_mul(ONES));
    }
    strays == 0
}
