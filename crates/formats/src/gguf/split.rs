//! A model split over several files, as `llama-gguf-split` writes it. The first file has the metadata.

use std::path::Path;

use crate::{Container, Error, ModelFile, Result};

/// The parsed name of one part of a split model: `STEM-00002-of-00005.gguf`.
pub struct SplitName<'a> {
    /// What all the parts' names start with.
    pub stem: &'a str,
    /// This part's number, counting from 1.
    pub number: usize,
    /// The number of parts.
    pub count: usize,
}

impl<'a> SplitName<'a> {
    /// Parses a file name. `None` if it is not the name of a part.
    pub fn of(name: &'a str) -> Option<Self> {
        let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, number) = rest.rsplit_once('-')?;
        let part = Self { stem, number: number.parse().ok()?, count: count.parse().ok()? };
        (count.len() == 5 && (1..=part.count).contains(&part.number) && part.name(part.number) == name)
            .then_some(part)
    }

    /// The names of all the parts, in order.
    pub fn names(&self) -> impl Iterator<Item = String> {
        (1..=self.count).map(|number| self.name(number))
    }

    fn name(&self, number: usize) -> String {
        format!("{}-{number:05}-of-{:05}.gguf", self.stem, self.count)
    }
}

/// Opens the whole model, given the path of any of its parts.
pub fn join(path: &Path, open: impl Fn(&Path) -> Result<ModelFile>) -> Result<ModelFile> {
    let named = open(path)?;
    let count = named.metadata.get::<usize>("split.count")?.unwrap_or(1);
    if count <= 1 {
        return Ok(named);
    }
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let part = SplitName::of(&name).filter(|part| part.count == count).ok_or_else(|| {
        Error::NotAModel(format!("this is one of {count} parts, and the others are found by its name; end that in -00001-of-{count:05}.gguf and so on"))
    })?;
    let mut first = None;
    let mut tensors = Vec::new();
    let mut integers = Vec::new();
    for (index, name) in part.names().enumerate() {
        let path = path.with_file_name(&name);
        if !path.is_file() {
            return Err(Error::NotAModel(format!(
                "the part {name} is missing; download it into the same folder"
            )));
        }
        let file = open(&path).map_err(|error| Error::NotAModel(format!("in {name}, {error}")))?;
        if file.metadata.get::<usize>("split.no")? != Some(index)
            || file.metadata.get("split.count")? != Some(count)
        {
            return Err(Error::Malformed(format!("{name} is not part {} of {count}", index + 1)));
        }
        first.get_or_insert(file.metadata);
        tensors.extend(file.tensors.into_values());
        integers.extend(file.integers.into_values());
    }
    let mut metadata = first.unwrap_or_default();
    let found = tensors.len() + integers.len();
    if let Some(expected) =
        metadata.get::<usize>("split.tensors.count")?.filter(|&expected| expected != found)
    {
        return Err(Error::Malformed(format!("the parts have {found} tensors, and should have {expected}")));
    }
    metadata.take("split.");
    ModelFile::new(Container::Gguf, metadata, tensors)?.with_integers(integers)
}
