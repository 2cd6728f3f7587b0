// Copies runs of words from one buffer to another. The table has where each starts in both.

struct Params { entries: u32, len: u32, stride: u32 }
var<immediate> params: Params;
@group(0) @binding(0) var<storage, read> table: array<u32>;
@group(0) @binding(1) var<storage, read> input: array<u32>;
@group(0) @binding(2) var<storage, read_write> out: array<u32>;

fn run() {
    let source = table[params.entries + 2u * group.y];
    let destination = table[params.entries + 2u * group.y + 1u];
    for (var i = group.x * THREADS + thread; i < params.len; i += params.stride) {
        out[destination + i] = input[source + i];
    }
}
