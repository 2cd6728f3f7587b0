//! A graph's nodes, and the bytes of its initialisers, in the file or beside it.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rten_onnx::onnx::{DataLocation, DataType, ModelProto, NodeProto, TensorProto};

use crate::region::Region;
use crate::{BlockType, Error, Result, Tensor, folder, sniff};

/// The most nodes to search between an initialiser and its use, through reshapes, casts and look-ups.
const MAX_SEARCH_STEPS: usize = 64;

pub struct Graph {
    pub nodes: Vec<NodeProto>,
    initialisers: BTreeMap<String, Initialiser>,
    /// Maps each output's name to the index of the node that produces it.
    producers: HashMap<String, usize>,
}

pub struct Initialiser {
    kind: Option<DataType>,
    /// The dimensions, innermost first.
    dims: Vec<usize>,
    pub region: Region,
    pub bytes: usize,
}

/// The files of external data, each with its length.
type ExternalFiles = HashMap<String, (Arc<std::fs::File>, u64)>;

impl Graph {
    pub fn read(path: &Path) -> Result<Self> {
        let unreadable = |cause: String| Error::Malformed(format!("the ONNX graph is unreadable ({cause})"));
        let model = ModelProto::parse_file(sniff::open(path)?.rewound()?)
            .map_err(|error| unreadable(error.to_string()))?;
        let graph = model.graph.ok_or_else(|| unreadable("it has no graph".to_owned()))?;
        let mut opened = ExternalFiles::new();
        let mut initialisers = BTreeMap::new();
        for tensor in graph.initializer {
            let name = tensor.name.as_deref().unwrap_or_default().escape_debug().to_string();
            initialisers.insert(name.clone(), Initialiser::new(tensor, &name, path, &mut opened)?);
        }
        let outputs = graph
            .node
            .iter()
            .enumerate()
            .flat_map(|(index, node)| node.output.iter().map(move |output| (output.clone(), index)));
        Ok(Self { producers: outputs.collect(), nodes: graph.node, initialisers })
    }

    pub fn initialiser_names(&self) -> impl Iterator<Item = &str> {
        self.initialisers.keys().map(String::as_str)
    }

    /// Searches backwards from `input` for the nearest initialiser that `is_wanted` accepts.
    pub fn source(
        &self,
        input: &str,
        is_wanted: impl Fn(&str, &Initialiser) -> bool,
    ) -> Option<(&str, &Initialiser)> {
        let mut open = VecDeque::from([input]);
        for _ in 0..MAX_SEARCH_STEPS {
            let name = open.pop_front()?;
            if let Some((name, found)) =
                self.initialisers.get_key_value(name).filter(|(name, found)| is_wanted(name, found))
            {
                return Some((name, found));
            }
            open.extend(
                self.producers
                    .get(name)
                    .into_iter()
                    .flat_map(|&node| &self.nodes[node].input)
                    .map(String::as_str),
            );
        }
        None
    }

    /// The float initialiser that `input` is derived from, reshaped to rows of `columns` values if that is given.
    pub fn floats(&self, input: &str, columns: Option<usize>) -> Result<Tensor> {
        let missing = || Error::Malformed(format!("the graph has no floats for {input:.80?}"));
        let (name, found) =
            self.source(input, |_, found| found.float_type().is_some()).ok_or_else(missing)?;
        let kind = found.float_type().ok_or_else(missing)?;
        let count = found.dims.iter().fold(1usize, |count, &dim| count.saturating_mul(dim));
        let dims = columns.map_or(found.dims.clone(), |columns| vec![columns, count / columns.max(1)]);
        let is_whole = count > 0 && count.checked_mul(kind.block_bytes()) == Some(found.bytes);
        if dims.is_empty() || !is_whole || dims.iter().product::<usize>() != count {
            return Err(Error::Malformed(format!("tensor {name} does not have the size of its shape")));
        }
        Ok(Tensor::stored(name, dims, kind, found.region.clone()))
    }
}

/// The path of an external data file. A symbolic link may only lead into the graph's folder, or into the folder that
/// the graph itself links to, as in the hub cache.
fn external_file(graph: &Path, location: &str) -> Result<PathBuf> {
    let path = folder::inside(folder::of(graph), location, "the graph")?;
    let real =
        |path: &Path| path.canonicalize().map_err(|error| Error::Io(path.display().to_string(), error));
    let data = real(&path)?;
    if !data.starts_with(real(folder::of(graph))?) && data.parent() != real(graph)?.parent() {
        return Err(Error::NotAModel(format!(
            "the graph names {location:?}, which is a link to outside the folder; move the file into it"
        )));
    }
    Ok(path)
}

impl Initialiser {
    fn new(tensor: TensorProto, name: &str, graph: &Path, opened: &mut ExternalFiles) -> Result<Self> {
        let kind = tensor.data_type;
        let dims = tensor.dims.iter().rev().map(|&dim| dim.try_into().unwrap_or(0)).collect();
        if tensor.data_location != Some(DataLocation::EXTERNAL) {
            // Unless the data is raw, ONNX stores each value of a narrow type in an `i32`.
            let size = if matches!(kind, Some(DataType::FLOAT16 | DataType::BFLOAT16)) { 2 } else { 1 };
            let listed =
                tensor.int32_data.iter().flat_map(|value| value.to_le_bytes().into_iter().take(size));
            let listed =
                || listed.chain(tensor.float_data.iter().flat_map(|value| value.to_le_bytes())).collect();
            let bytes: Vec<_> = tensor.raw_data.map_or_else(listed, |raw| raw.into_inner());
            return Ok(Self { kind, dims, bytes: bytes.len(), region: Region::Memory(bytes.into()) });
        }
        let entry = |key: &str| {
            tensor.external_data.iter().find(|entry| entry.key.as_deref() == Some(key))?.value.as_deref()
        };
        let number = |key: &str| {
            entry(key)
                .map(|text| {
                    text.parse::<u64>()
                        .map_err(|_| Error::Malformed(format!("tensor {name} has the {key} {text:.30?}")))
                })
                .transpose()
        };
        let location = entry("location").unwrap_or_default();
        if !opened.contains_key(location) {
            let sniff::Opened { file, length, .. } = sniff::open(&external_file(graph, location)?)?;
            opened.insert(location.to_owned(), (Arc::new(file), length));
        }
        let (file, length) = &opened[location];
        let offset = number("offset")?.unwrap_or(0);
        let bytes = number("length")?.unwrap_or(length.saturating_sub(offset));
        if offset.saturating_add(bytes) > *length {
            return Err(Error::Truncated(format!(
                "{location} has {length} bytes and needs {}",
                offset.saturating_add(bytes)
            )));
        }
        Ok(Self { kind, dims, region: Region::File(file.clone(), offset), bytes: bytes as usize })
    }

    pub fn is_bytes(&self) -> bool {
        matches!(self.kind, Some(DataType::UINT8 | DataType::UINT4))
    }

    fn float_type(&self) -> Option<BlockType> {
        match self.kind? {
            DataType::FLOAT => Some(BlockType::F32),
            DataType::FLOAT16 => Some(BlockType::F16),
            DataType::BFLOAT16 => Some(BlockType::BF16),
            _ => None,
        }
    }
}
