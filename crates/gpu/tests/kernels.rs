//! Checks of the kernels that need no GPU.

use std::path::PathBuf;
use std::thread;

use naga::back::msl;
use naga::valid::{Capabilities, ValidationFlags, Validator};
use shohin_gpu::Kernel;
use shohin_gpu::cuda::{Nvrtc, Target, is_bundle_current};

#[test]
fn every_kernel_translates_to_metal() {
    for kernel in Kernel::all() {
        let (name, source) = (kernel.name(), kernel.source());
        let module = naga::front::wgsl::parse_str(&source)
            .unwrap_or_else(|error| panic!("{name}: {}", error.emit_to_string(&source)));
        let info = Validator::new(ValidationFlags::all(), Capabilities::IMMEDIATES)
            .validate(&module)
            .unwrap_or_else(|error| panic!("{name}: {}", error.emit_to_string(&source)));
        let options = msl::Options { lang_version: (2, 3), ..Default::default() };
        let (metal, translation) = msl::write_string(&module, &info, &options, &Default::default()).unwrap();
        assert!(translation.entry_point_names[0].is_ok() && metal.contains("kernel void"), "{name}");
    }
}

#[test]
fn the_embedded_ptx_is_that_of_these_kernels() {
    assert!(is_bundle_current(), "run .ci/embed_ptx");
}

#[test]
#[ignore = "needs NVRTC 12.8 or 12.9"]
fn every_kernel_compiles_for_pascal_to_blackwell_and_the_hot_ones_stay_in_registers() {
    let cache =
        std::env::var_os("SHOHIN_CI_CACHE").map_or_else(|| env!("CARGO_TARGET_TMPDIR").into(), PathBuf::from);
    let nvrtc = &Nvrtc::find(&cache.join("cuda")).expect("NVRTC is on the library path");
    let compile_all = |capability: i32| {
        assert!(nvrtc.supports(capability));
        let faults = Kernel::for_cuda()
            .into_iter()
            .filter(|kernel| capability >= 80 || !kernel.wants_tensor_cores())
            .filter_map(|kernel| {
                let compiled = nvrtc
                    .compile(kernel, Target::Machine(capability))
                    .unwrap_or_else(|fault| panic!("{}: {fault}", kernel.name()));
                assert!(compiled.image.starts_with(b"\x7fELF"));
                let usage = Vec::from_iter(
                    compiled.log.lines().filter(|line| line.contains("spill") || line.contains("registers")),
                )
                .join(";");
                println!("sm_{capability} {}: {usage}", kernel.name());
                let expected = match (capability, kernel.name().as_str()) {
                    // No model has such heads, and 256 threads cannot hold their matrix.
                    (_, "delta256") => return None,
                    // Six registers spill. A kernel for four rows would not, but would read all the weights twice.
                    (86, "few_rows_base3_8") => " 24 bytes stack frame, 24 bytes spill stores",
                    _ => " 0 bytes stack frame, 0 bytes spill stores",
                };
                (!usage.contains(expected)).then(|| format!("sm_{capability} {}", kernel.name()))
            });
        faults.collect::<Vec<_>>()
    };
    let faults = thread::scope(|scope| {
        [90, 61, 86, 120]
            .map(|capability| scope.spawn(move || compile_all(capability)))
            .map(|thread| thread.join().unwrap())
    });
    assert_eq!(faults.concat(), [""; 0]);
}
