//! Stands in for the GPUs in a build without the `gpu` feature.

use std::convert::Infallible;

use shohin_backend::Error;
use shohin_engine::{ImageEncoder, Projector};

use crate::devices::GpuLoad;
use crate::{Device, Room, Workload};

/// There is no value of this type.
#[derive(Clone)]
pub(crate) struct SharedGpu(Infallible);

impl SharedGpu {
    pub fn open(device: &Device, _threads: usize) -> Result<Option<Self>, Error> {
        let Device::Gpu(name) = device else { return Ok(None) };
        Err(Error::Unavailable(format!("cannot use {name}: shohin was built without its `gpu` feature")))
    }

    pub fn name(&self) -> String {
        match self.0 {}
    }

    pub fn is_lost(&self) -> bool {
        match self.0 {}
    }

    pub fn room_for(&self, _: &Workload<'_>) -> Option<Room> {
        match self.0 {}
    }

    pub fn image_encoder(&self, _: Projector) -> Box<dyn ImageEncoder> {
        match self.0 {}
    }

    pub fn load(&self, _: &Workload<'_>) -> shohin_engine::Result<GpuLoad> {
        match self.0 {}
    }
}
