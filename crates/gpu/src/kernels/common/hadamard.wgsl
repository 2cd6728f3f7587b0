// The Walsh-Hadamard transform, unscaled, of values that the workgroup shares.

var<workgroup> staged: array<vec4<f32>, STAGED_VECTORS>;

// The first two stages, which a vector goes through on its way into `staged`.
fn transform_within(four: vec4<f32>, block: u32) -> vec4<f32> {
    let signs = vec4(1.0, -1.0, 1.0, -1.0);
    let once = select(four, fma(four, signs, four.yxwz), block >= 2u);
    return select(once, fma(once, signs.xzyw, once.zwxy), block >= 4u);
}

// The others, two to a pass, for each `block` values in the first `vectors`. It ends with a barrier.
fn transform_across(vectors: u32, block: u32) {
    var apart = 1u;
    workgroupBarrier();
    for (; 16u * apart <= block; apart *= 4u) {
        for (var i = thread; i < vectors / 4u; i += THREADS) {
            let a = 4u * i - 3u * (i & (apart - 1u));
            let low = staged[a] + staged[a + apart];
            let low_difference = staged[a] - staged[a + apart];
            let high = staged[a + 2u * apart] + staged[a + 3u * apart];
            let high_difference = staged[a + 2u * apart] - staged[a + 3u * apart];
            staged[a] = low + high;
            staged[a + apart] = low_difference + high_difference;
            staged[a + 2u * apart] = low - high;
            staged[a + 3u * apart] = low_difference - high_difference;
        }
        workgroupBarrier();
    }
    if 8u * apart <= block {
        for (var i = thread; i < vectors / 2u; i += THREADS) {
            let a = 2u * i - (i & (apart - 1u));
            let first = staged[a];
            let second = staged[a + apart];
            staged[a] = first + second;
            staged[a + apart] = first - second;
        }
        workgroupBarrier();
    }
}
