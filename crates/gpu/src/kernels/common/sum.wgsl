// A sum over the workgroup, in one order whatever the width of a subgroup.

var<workgroup> addends: array<f32, THREADS>;
var<workgroup> subtotals: array<f32, 16>;

fn group_sum(value: f32) -> f32 {
    addends[thread] = value;
    workgroupBarrier();
    if thread < 16u {
        var subtotal = 0.0;
        for (var i = 0u; i < THREADS / 16u; i++) {
            subtotal += addends[16u * i + thread];
        }
        subtotals[thread] = subtotal;
    }
    workgroupBarrier();
    var total = 0.0;
    for (var i = 0u; i < 16u; i++) {
        total += subtotals[i];
    }
    return total;
}
