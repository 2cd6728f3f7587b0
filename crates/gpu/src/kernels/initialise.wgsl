// Fills a slot of a pool with zeros, or with a copy of another.

struct Params { original: u32, slot: u32, len: u32, stride: u32 }
var<immediate> params: Params;
@group(0) @binding(0) var<storage, read_write> pool: array<vec4<u32>>;

fn run() {
    for (var i = group.x * THREADS + thread; i < params.len; i += params.stride) {
        var words = vec4(0u);
        if params.original != NONE {
            words = pool[params.original + i];
        }
        pool[params.slot + i] = words;
    }
}
