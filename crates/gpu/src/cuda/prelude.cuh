// What the translated kernels stand on. It needs no header, since NVRTC has none.

typedef unsigned int u32;
typedef int i32;
typedef float f32;

template <class T, int N> struct alignas(N == 3 ? 4 : sizeof(T) * N) Vector { T v[N]; };
template <class T, int N> struct Array { T v[N]; };
template <class T> struct Slice { T* v; };

#define INLINE __device__ __forceinline__

template <class T> INLINE T least(T a, T b) { return b < a ? b : a; }
template <class T> INLINE T most(T a, T b) { return b > a ? b : a; }
INLINE f32 least(f32 a, f32 b) { return fminf(a, b); }
INLINE f32 most(f32 a, f32 b) { return fmaxf(a, b); }

template <class To, class From> INLINE To bitcast(From value) {
    union { From from; To to; } both = {value};
    return both.to;
}

// The test that runs kernels on CPU threads brings its own versions of the rest.
#ifdef __CUDA_ARCH__

// No kernel lets such a sum pass 2^31. A compiler that knows it can fold a constant into an address.
INLINE u32 add_indices(u32 a, u32 b) { return (i32)a + (i32)b; }

// NVRTC 11 declares `__dp4a`, and does not define it.
INLINE i32 dp4a(u32 a, u32 b, i32 total) {
    asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(total) : "r"(a), "r"(b));
    return total;
}

INLINE Vector<f32, 2> unpack_halves(u32 word) {
    Vector<f32, 2> two;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(two.v[0]), "=f"(two.v[1]) : "r"(word));
    return two;
}

INLINE u32 pack_halves(Vector<f32, 2> two) {
    u32 word;
    asm("{ .reg .b16 low, high; cvt.rn.f16.f32 low, %1; cvt.rn.f16.f32 high, %2; mov.b32 %0, {low, high}; }"
        : "=r"(word) : "f"(two.v[0]), "f"(two.v[1]));
    return word;
}

INLINE Vector<u32, 4> load_once(const void* address) {
    Vector<u32, 4> four;
    asm volatile("ld.global.cs.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
        : "=r"(four.v[0]), "=r"(four.v[1]), "=r"(four.v[2]), "=r"(four.v[3]) : "l"(address));
    return four;
}

INLINE void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// On Hopper and later, a launch in a graph starts once every block of the one before has, and overlaps it up to here.
INLINE void await_inputs() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE void let_next_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

#if __CUDA_ARCH__ >= 800
#define HAS_TENSOR_CORES
INLINE Vector<i32, 4> warp_product(Vector<u32, 4> a, Vector<u32, 2> b, Vector<i32, 4> sums) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums.v[0]), "+r"(sums.v[1]), "+r"(sums.v[2]), "+r"(sums.v[3])
        : "r"(a.v[0]), "r"(a.v[1]), "r"(a.v[2]), "r"(a.v[3]), "r"(b.v[0]), "r"(b.v[1]));
    return sums;
}
#endif

#endif
