// A tensor core's instruction, `mma.m16n8k32`, in plain terms. CUDA's prelude replaces it.
//
// Thread `4g + t` of each 32 holds eight columns, the same for all `g`: of rows `g` and `g + 8` in `a` (x and z, y and w)
// and of token `g` in `b`. It gets the sums of those two rows for tokens `2t` and `2t + 1`.

var<workgroup> warp_rows: array<vec4<u32>, THREADS>;
var<workgroup> warp_tokens: array<vec2<u32>, THREADS>;

fn warp_product(a: vec4<u32>, b: vec2<u32>, start: vec4<i32>) -> vec4<i32> {
    workgroupBarrier();
    warp_rows[thread] = a;
    warp_tokens[thread] = b;
    workgroupBarrier();
    var sums = start;
    for (var t = 0u; t < 4u; t++) {
        let rows = warp_rows[thread / 4u * 4u + t];
        let even = warp_tokens[thread / 32u * 32u + 8u * (thread % 4u) + t];
        let odd = warp_tokens[thread / 32u * 32u + 8u * (thread % 4u) + 4u + t];
        sums.x = add_byte_products(rows.x, even.x, add_byte_products(rows.z, even.y, sums.x));
        sums.y = add_byte_products(rows.x, odd.x, add_byte_products(rows.z, odd.y, sums.y));
        sums.z = add_byte_products(rows.y, even.x, add_byte_products(rows.w, even.y, sums.z));
        sums.w = add_byte_products(rows.y, odd.x, add_byte_products(rows.w, odd.y, sums.w));
    }
    return sums;
}
