// Ends a piece of a submission, by adding the submission's serial number to a counter. `watchdog.rs` says why.

struct Params { serial: u32 }
var<immediate> params: Params;
@group(0) @binding(0) var<storage, read> table: array<u32>;
@group(0) @binding(1) var<storage, read_write> counter: array<u32>;

fn run() {
    counter[0] += table[params.serial];
}
