//! Calls to the CUDA driver. The library is loaded at first use, and only functions of CUDA 11.8 are called.

#![expect(unsafe_code, reason = "the driver is a C library")]

use std::ffi::{CStr, CString, c_void};
use std::mem::MaybeUninit;
use std::path::Path;
use std::ptr::{from_ref, null_mut};
use std::sync::{Mutex, PoisonError};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};
use shohin_backend::{Error, Result};

use super::embedded::{self, OLDEST_CARD, OLDEST_TENSOR_CORES};
use super::{Call, Driver, Handle, Nvrtc, Target};
use crate::Kernel;

const OLDEST_DRIVER: i32 = 11_080;
/// The oldest compute capability whose launches can overlap, and the oldest driver that keeps the overlap in a graph.
const OLDEST_OVERLAP: (i32, i32) = (90, 12_030);
/// The size to report when the driver runs out of memory without giving one. It is the driver's smallest mapping.
const UNKNOWN_BYTES: usize = 2 << 20;

fn check(status: CUresult) -> Result<()> {
    match status {
        CUresult::CUDA_SUCCESS => Ok(()),
        CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::OutOfMemory(UNKNOWN_BYTES)),
        _ => Err(Error::Lost(format!("CUDA reports {status:?}"))),
    }
}

/// Returns the value that `call` writes through its out-pointer.
///
/// # Safety
/// `call` must write a whole `T` if it succeeds.
unsafe fn output<T>(call: impl FnOnce(*mut T) -> CUresult) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    // SAFETY: the call succeeded, so by the caller's contract it wrote the value.
    check(call(value.as_mut_ptr())).map(|()| unsafe { value.assume_init() })
}

pub struct Card {
    pub name: String,
    pub driver: String,
    pub is_discrete: bool,
    device: sys::CUdevice,
    capability: i32,
    driver_version: i32,
}

/// The cards, or why there is none and what would help.
pub fn cards() -> std::result::Result<Vec<Card>, String> {
    const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
    const NO_CARD: &str = "NVIDIA's driver finds no card; see nvidia-smi and CUDA_VISIBLE_DEVICES";
    // SAFETY: loading the library runs only its own set-up.
    if !unsafe { sys::is_culib_present() } {
        return Err(format!(
            "NVIDIA's driver, {LIBRARY}, is missing; install it (the CUDA toolkit is not needed), \
             or give a container the card with --gpus all"
        ));
    }
    // SAFETY: the library is there.
    match unsafe { sys::cuInit(0) } {
        CUresult::CUDA_SUCCESS => {}
        CUresult::CUDA_ERROR_NO_DEVICE => return Err(NO_CARD.to_owned()),
        status => {
            return Err(format!(
                "NVIDIA's driver does not start ({status:?}); if it was just updated, restart the machine"
            ));
        }
    }
    // SAFETY: it fills an integer.
    let count = unsafe { output(|count| sys::cuDeviceGetCount(count)) };
    let cards: Vec<_> = count
        .and_then(|count| (0..count).map(Card::describe).collect())
        .map_err(|error| error.to_string())?;
    if cards.is_empty() { Err(NO_CARD.to_owned()) } else { Ok(cards) }
}

impl Card {
    fn describe(ordinal: i32) -> Result<Self> {
        let mut name = [0u8; 256];
        // SAFETY: each call fills an integer, but for the name, which is given its length less a zero.
        unsafe {
            let device = output(|device| sys::cuDeviceGet(device, ordinal))?;
            let driver_version = output(|version| sys::cuDriverGetVersion(version))?;
            let attribute = |attribute| output(|value| sys::cuDeviceGetAttribute(value, attribute, device));
            check(sys::cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as i32 - 1, device))?;
            Ok(Self {
                name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned(),
                driver: format!("CUDA {}.{}", driver_version / 1000, driver_version % 1000 / 10),
                is_discrete: attribute(Attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED)? == 0,
                capability: 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
                    + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
                device,
                driver_version,
            })
        }
    }

    pub fn open(&self, cache: &Path) -> Result<Context> {
        if self.capability < OLDEST_CARD {
            return Err(Error::Unavailable(format!(
                "it is an sm_{}, and CUDA needs sm_{OLDEST_CARD} or later here",
                self.capability
            )));
        }
        if self.driver_version < OLDEST_DRIVER {
            return Err(Error::Unavailable(format!(
                "its driver is for {}; update it to one for 11.8 or later",
                self.driver
            )));
        }
        // Machine code runs only on a driver of its compiler's major version, or a later one.
        let suits =
            |nvrtc: &Nvrtc| nvrtc.supports(self.capability) && nvrtc.version[0] <= self.driver_version / 1000;
        let nvrtc = Nvrtc::find(&cache.join("cuda")).filter(suits).filter(|nvrtc| {
            let trial = nvrtc.compile(Kernel::Prepare, Target::Machine(self.capability));
            trial.inspect_err(|fault| log::warn!("NVRTC does not work: {fault}")).is_ok()
        });
        if nvrtc.is_none() {
            log::info!("there is no NVRTC that suits this card and driver, so the embedded kernels are used");
        }
        let mut context = Context {
            // SAFETY: it fills a pointer.
            context: unsafe { output(|context| sys::cuDevicePrimaryCtxRetain(context, self.device))? },
            stream: null_mut(),
            device: self.device,
            capability: self.capability,
            is_discrete: self.is_discrete,
            // The embedded kernels do not wait for one another.
            overlaps: nvrtc.is_some()
                && self.capability >= OLDEST_OVERLAP.0
                && self.driver_version >= OLDEST_OVERLAP.1,
            driver: self.driver.clone(),
            nvrtc,
            modules: Mutex::default(),
        };
        context.enter()?;
        // SAFETY: it fills a pointer, and the context is current.
        context.stream = unsafe {
            output(|stream| sys::cuStreamCreate(stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?
        };
        Ok(context)
    }
}

pub struct Context {
    context: sys::CUcontext,
    stream: sys::CUstream,
    device: sys::CUdevice,
    capability: i32,
    is_discrete: bool,
    overlaps: bool,
    driver: String,
    nvrtc: Option<Nvrtc>,
    modules: Mutex<Vec<sys::CUmodule>>,
}

// SAFETY: the driver's handles may be used from any thread that has entered their context, as each method does.
unsafe impl Send for Context {}
// SAFETY: each method enters the context, and the driver's calls are thread-safe.
unsafe impl Sync for Context {}

impl Context {
    fn enter(&self) -> Result<()> {
        // SAFETY: the context is retained for as long as `self` lives.
        check(unsafe { sys::cuCtxSetCurrent(self.context) })
    }

    fn start(&self, call: &Call, overlaps: bool) -> Result<()> {
        // SAFETY: the attribute is integers, for which zeros are valid. The driver copies the arguments before it returns, and
        // no kernel's are larger than ours. A kernel keeps within its buffers, which a test runs under AddressSanitizer to see.
        unsafe {
            let mut overlap: sys::CUlaunchAttribute = std::mem::zeroed();
            overlap.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
            overlap.value.programmaticStreamSerializationAllowed = 1;
            let config = sys::CUlaunchConfig {
                gridDimX: call.blocks[0],
                gridDimY: call.blocks[1],
                gridDimZ: call.blocks[2],
                blockDimX: call.threads,
                blockDimY: 1,
                blockDimZ: 1,
                sharedMemBytes: 0,
                hStream: self.stream,
                attrs: &mut overlap,
                numAttrs: overlaps.into(),
            };
            let mut parameters = [from_ref(&call.arguments).cast_mut().cast::<c_void>()];
            check(sys::cuLaunchKernelEx(&config, call.function as _, parameters.as_mut_ptr(), null_mut()))
        }
    }
}

impl Driver for Context {
    fn software(&self) -> String {
        let compiler = match &self.nvrtc {
            Some(Nvrtc { version: [major, minor], .. }) => format!("NVRTC {major}.{minor}"),
            None => "embedded PTX".to_owned(),
        };
        format!("{}, {compiler}, source {:08x}", self.driver, embedded::version())
    }

    fn has_tensor_cores(&self) -> bool {
        self.capability >= OLDEST_TENSOR_CORES
    }

    fn shares_memory(&self) -> bool {
        !self.is_discrete
    }

    fn allocate(&self, bytes: usize) -> Result<Handle> {
        let mut address = 0;
        self.enter()?;
        // SAFETY: it fills an address, and what is cleared is what was allocated.
        unsafe {
            match sys::cuMemAlloc_v2(&mut address, bytes) {
                CUresult::CUDA_ERROR_OUT_OF_MEMORY => return Err(Error::OutOfMemory(bytes)),
                status => check(status)?,
            }
            check(sys::cuMemsetD8Async(address, 0, bytes, self.stream)).map(|()| address)
        }
    }

    fn free(&self, address: Handle) {
        // SAFETY: it came from `allocate`, and the wait is for the clearing, if that is all that it was used for.
        let _ = self.wait().map(|()| unsafe { sys::cuMemFree_v2(address) });
    }

    fn upload(&self, address: Handle, words: &[u32]) -> Result<()> {
        self.enter()?;
        // SAFETY: memory that is not pinned has been read by the time that this returns.
        check(unsafe {
            sys::cuMemcpyHtoDAsync_v2(address, words.as_ptr().cast(), size_of_val(words), self.stream)
        })
    }

    fn download(&self, address: Handle, words: &mut [u32]) -> Result<()> {
        self.enter()?;
        // SAFETY: the copy is waited for while `words` is still borrowed.
        check(unsafe {
            sys::cuMemcpyDtoHAsync_v2(words.as_mut_ptr().cast(), address, size_of_val(words), self.stream)
        })
        .and(self.wait())
    }

    fn load(&self, kernel: Kernel) -> Result<Handle> {
        let image = match &self.nvrtc {
            Some(nvrtc) => {
                nvrtc.compile(kernel, Target::Machine(self.capability)).map(|compiled| compiled.image)
            }
            None => embedded::ptx(kernel).map(<[u8]>::to_vec).ok_or_else(|| "it is not embedded".to_owned()),
        };
        let image = image.map_err(|fault| {
            Error::Unavailable(format!("cannot compile the kernel {}: {fault}", kernel.name()))
        })?;
        let name = CString::new(kernel.name()).expect("a name has no zero in it");
        self.enter()?;
        // SAFETY: the image is whole, as its checksum or its last zero shows, and each call fills a pointer.
        unsafe {
            let module = output(|module| sys::cuModuleLoadData(module, image.as_ptr().cast()))?;
            self.modules.lock().unwrap_or_else(PoisonError::into_inner).push(module);
            output(|function| sys::cuModuleGetFunction(function, module, name.as_ptr()))
                .map(|function| function as Handle)
        }
    }

    fn launch(&self, calls: &[Call]) -> Result<()> {
        self.enter()?;
        calls.iter().try_for_each(|call| self.start(call, false))
    }

    fn capture(&self, calls: &[Call]) -> Result<Handle> {
        self.enter()?;
        // SAFETY: the capture is ended whatever happens in it, and each call fills a pointer. The graph is only a description,
        // which what is made from it does not need.
        unsafe {
            check(sys::cuStreamBeginCapture_v2(
                self.stream,
                sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL,
            ))?;
            let started = calls.iter().try_for_each(|call| self.start(call, self.overlaps));
            let graph = output(|graph| sys::cuStreamEndCapture(self.stream, graph))?;
            let made = started.and_then(|()| output(|made| sys::cuGraphInstantiateWithFlags(made, graph, 0)));
            check(sys::cuGraphDestroy(graph)).and(made).map(|made| made as Handle)
        }
    }

    fn replay(&self, graph: Handle) -> Result<()> {
        self.enter()?;
        // SAFETY: it came from `capture`, and is discarded before any of its buffers is freed.
        check(unsafe { sys::cuGraphLaunch(graph as _, self.stream) })
    }

    fn discard(&self, graph: Handle) {
        // SAFETY: it came from `capture`, and is discarded once.
        let _ = self.enter().map(|()| unsafe { sys::cuGraphExecDestroy(graph as _) });
    }

    fn wait(&self) -> Result<()> {
        self.enter()?;
        // SAFETY: the stream is this context's.
        check(unsafe { sys::cuStreamSynchronize(self.stream) })
    }

    fn free_bytes(&self) -> Option<usize> {
        // On DGX Spark and Jetson the driver counts the page cache as used, though the system would give it up.
        if self.shares_memory()
            && let Some(available) = shohin_platform::available_memory()
        {
            return Some(available);
        }
        // SAFETY: it fills two sizes.
        self.enter().and_then(|()| unsafe { output(|free| sys::cuMemGetInfo_v2(free, &mut 0)) }).ok()
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let _ = self.wait();
        // SAFETY: nothing is running, and each of these was made or retained once.
        unsafe {
            for &module in self.modules.get_mut().unwrap_or_else(PoisonError::into_inner).iter() {
                let _ = sys::cuModuleUnload(module);
            }
            let _ = (!self.stream.is_null()).then(|| sys::cuStreamDestroy_v2(self.stream));
            let _ = sys::cuDevicePrimaryCtxRelease_v2(self.device);
        }
    }
}
