// The two ceilings on a device's speed: reading memory, and multiplying bytes.

struct Params { first: u32, len: u32, stride: u32, rounds: u32 }
var<immediate> params: Params;
@group(0) @binding(0) var<storage, read> input: array<vec4<u32>>;
@group(0) @binding(1) var<storage, read_write> out: array<u32>;

const CHAINS = 8u;

fn run() {
    var seen = vec4(thread);
    for (var i = group.x * THREADS + thread; i < params.len; i += 4u * params.stride) {
        for (var k = 0u; k < 4u; k++) {
            seen += input[params.first + min(i + k * params.stride, params.len - 1u)];
        }
    }
    var sums: array<vec4<i32>, CHAINS>;
    for (var turn = 0u; turn < params.rounds; turn++) {
        for (var chain = 0u; chain < CHAINS; chain++) {
            let operand = seen.x ^ (CHAINS * turn + chain);
            if USES_TENSOR_CORES {
                sums[chain] = warp_product(seen, vec2(operand), sums[chain]);
            } else {
                for (var k = 0u; k < 4u; k++) {
                    sums[chain][k] = add_byte_products(seen[k], operand, sums[chain][k]);
                }
            }
        }
    }
    for (var chain = 0u; chain < CHAINS; chain++) {
        seen += bitcast<vec4<u32>>(sums[chain]);
    }
    // The work must seem to matter.
    if (seen.x ^ seen.y ^ seen.z ^ seen.w) == NONE {
        out[0] = thread;
    }
}
