// The parts of a softmax for 8 queries, where each of 128 threads has one token.

// For each token, with four queries to a vector.
var<workgroup> shares: array<vec4<f32>, 2u * THREADS>;
var<workgroup> subtotals: array<vec4<f32>, 32>;

fn decays_of(exponents: vec4<f32>) -> vec4<f32> {
    return vec4(decay_of(exponents.x), decay_of(exponents.y), decay_of(exponents.z), decay_of(exponents.w));
}

// Over the tokens, of what the threads have put in `shares`: the maximum or the sum.
fn reduce(is_maximum: bool) -> array<vec4<f32>, 2> {
    workgroupBarrier();
    if thread < 32u {
        var subtotal = shares[thread];
        for (var i = 1u; i < 8u; i++) {
            subtotal = select(subtotal + shares[32u * i + thread], max(subtotal, shares[32u * i + thread]), is_maximum);
        }
        subtotals[thread] = subtotal;
    }
    workgroupBarrier();
    var totals = array(subtotals[0], subtotals[1]);
    for (var i = 2u; i < 32u; i++) {
        totals[i % 2u] = select(totals[i % 2u] + subtotals[i], max(totals[i % 2u], subtotals[i]), is_maximum);
    }
    return totals;
}
