//! A device that does nothing, so that loading and running a model on it only counts what a real one would be asked for.

use shohin_backend::Result;

use crate::device::{Device, DeviceInfo, Id, Launch, Region};
use crate::{Gpu, Kernel};

impl Gpu {
    /// A back end that reads no weights and computes nothing. Its buffers are at most `max_buffer_bytes` long.
    pub fn dry_run(max_buffer_bytes: usize) -> Result<Self> {
        Self::new(Box::new(NoDevice), device_info(max_buffer_bytes / 4), 1)
    }
}

pub fn device_info(max_words: usize) -> DeviceInfo {
    DeviceInfo {
        title: "no device".to_owned(),
        software: String::new(),
        max_words,
        has_tensor_cores: false,
        has_byte_products: true,
        reports_lost_work: true,
        shares_memory: false,
        is_dry_run: true,
    }
}

struct NoDevice;

impl Device for NoDevice {
    fn allocate(&mut self, _: Id, _: usize) -> Result<()> {
        Ok(())
    }

    fn free(&mut self, _: Id) {}

    fn upload(&mut self, _: Id, _: usize, _: &[u32]) -> Result<()> {
        Ok(())
    }

    fn compile(&mut self, _: &[Kernel]) -> Result<()> {
        Ok(())
    }

    fn submit(&mut self, _: &[Launch], _: bool, wanted: &[Region]) -> Result<Vec<Vec<u32>>> {
        Ok(wanted.iter().map(|(_, words)| vec![0; words.len()]).collect())
    }

    fn plans_made(&self) -> usize {
        0
    }

    fn free_bytes(&self) -> Option<usize> {
        None
    }
}
