// The GPU kernels, for AMD and NVIDIA alike. hiprtc compiles this file for the AMD device at hand;
// scripts/ptx turns it into kernels.ptx for NVIDIA. It includes no header, so neither needs a toolkit.
//
// Every wait has its own time limit, so that no kernel can leave a GPU stuck. Times are in ticks of
// the device's constant clock, whose rate the host asks the runtime for.

typedef unsigned int u32;
typedef unsigned long long u64;

#define KERNEL extern "C" __attribute__((global)) void
#define INLINE static inline __attribute__((device, always_inline))

#ifdef __CUDA_ARCH__
INLINE u32 thread_index() { return __nvvm_read_ptx_sreg_tid_x(); }
INLINE u32 block_index() { return __nvvm_read_ptx_sreg_ctaid_x(); }
INLINE u32 block_size() { return __nvvm_read_ptx_sreg_ntid_x(); }
INLINE u32 block_count() { return __nvvm_read_ptx_sreg_nctaid_x(); }
INLINE void fence() { __nvvm_membar_sys(); }
INLINE u32 atomic_add(u32 *word, u32 value) { return __nvvm_atom_add_gen_i((int *)word, value); }
INLINE u64 ticks() {
    u64 time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}
#else
INLINE u32 thread_index() { return threadIdx.x; }
INLINE u32 block_index() { return blockIdx.x; }
INLINE u32 block_size() { return blockDim.x; }
INLINE u32 block_count() { return gridDim.x; }
INLINE void fence() { __threadfence_system(); }
INLINE u32 atomic_add(u32 *word, u32 value) { return atomicAdd(word, value); }
INLINE u64 ticks() {
#if !defined(__HIP_DEVICE_COMPILE__)
    return 0;
#elif __has_builtin(__builtin_amdgcn_s_memrealtime) && !defined(__GFX11__) && !defined(__GFX12__)
    return __builtin_amdgcn_s_memrealtime();
#else
    const u32 get_realtime = 0x83;
    return __builtin_amdgcn_s_sendmsg_rtnl(get_realtime);
#endif
}
#endif

INLINE u64 first_element() { return (u64)block_index() * block_size() + thread_index(); }
INLINE u64 grid_size() { return (u64)block_count() * block_size(); }

// Whether `word` came to hold `value` in time.
INLINE bool await(const volatile u32 *word, u32 value, u64 limit) {
    for (u64 start = ticks(); *word != value;)
        if (ticks() - start > limit) return false;
    return true;
}

// storm

// `progress` is in host memory, and shows the host that a deep queue moves. Writing it is slow.
INLINE void count_launch(u32 *launches, volatile u32 *progress) {
    u32 count = atomic_add(launches, 1) + 1;
    if (count % 16 == 0) *progress = count;
}

KERNEL tick(u32 *launches, volatile u32 *progress) { count_launch(&launches[0], progress); }

KERNEL tock(u32 *launches, volatile u32 *progress) { count_launch(&launches[1], progress); }

KERNEL square(u32 *launches, volatile u32 *progress, const u32 *in, u32 *out, u64 count) {
    if (first_element() == 0) count_launch(&launches[2], progress);
    for (u64 i = first_element(); i < count; i += grid_size()) out[i] = in[i] * in[i];
}

// spans

// Its record tells which launch it was by its shape.
KERNEL mark(u32 *launches) {
    if (first_element() == 0) atomic_add(launches, 1);
}

// multistream

// counters[0] is the number of kernels running, counters[1] the number that found another.
// One thread counts for the block, or its own two waves would look like an overlap.
KERNEL overlap(u32 *counters, float *sums, u64 dwell) {
    if (thread_index() == 0 && atomic_add(&counters[0], 1) > 0) atomic_add(&counters[1], 1);
    if (thread_index() < 16) sums[thread_index()] += thread_index() + 1;
    if (thread_index() == 0) {
        // Without a dwell, each kernel ends before the next can be launched.
        for (u64 start = ticks(); ticks() - start < dwell;) {}
        atomic_add(&counters[0], ~0u);
        fence();
    }
}

// handshake

// words[0] is the flag. words[1] becomes 1 if the flag was cleared in time, and 2 if not.
KERNEL await_flag(volatile u32 *words, u64 limit) {
    words[1] = await(&words[0], 0, limit) ? 1 : 2;
    fence();
}

KERNEL clear_flag(volatile u32 *words) {
    words[0] = 0;
    fence();
}

// cooperative

KERNEL count_up(u32 *values, u64 count) {
    for (u64 i = first_element(); i < count; i += grid_size()) values[i] = i;
}

typedef u32 quad __attribute__((ext_vector_type(4)));

struct Total {
    u64 sum;
    u32 blocks_arrived, timed_out;
    u32 roll_call, unused;
};

#ifdef __CUDA_ARCH__
// A wait at the barrier has a limit of its own, so nothing need be settled beforehand.
INLINE bool can_sync(Total *, u64) { return true; }

// What `grid.sync()` uses: a word that the driver gives a cooperative launch, in a workspace whose
// address is in two environment registers. Its top bit flips when the last block arrives.
INLINE void grid_sync(Total *total, u64 limit) {
    __syncthreads();
    if (thread_index() == 0) {
        u32 high, low;
        asm("mov.u32 %0, %%envreg1;" : "=r"(high));
        asm("mov.u32 %0, %%envreg2;" : "=r"(low));
        u32 *barrier = (u32 *)((u64)high << 32 | low) + 1;
        const u32 top_bit = 1u << 31;
        fence();
        u32 before = atomic_add(barrier, block_index() == 0 ? top_bit - (block_count() - 1) : 1);
        for (u64 start = ticks(); !((before ^ *(volatile u32 *)barrier) & top_bit);) {
            if (ticks() - start > limit) {
                total->timed_out = 1;
                break;
            }
        }
        fence();
    }
    __syncthreads();
}
#else
extern "C" __attribute__((device, convergent)) void __ockl_grid_sync(void);

// AMD's barrier is in hardware and has no limit. So the blocks first prove, within one, that all of
// them are resident, and the first to know either way decides for all whether they enter it.
INLINE bool can_sync(Total *total, u64 limit) {
    const u32 all_present = 1, some_missing = 2;
    if (thread_index() == 0) {
        atomic_add(&total->blocks_arrived, 1);
        bool is_complete = await(&total->blocks_arrived, block_count(), limit);
        atomicCAS(&total->roll_call, 0u, is_complete ? all_present : some_missing);
        fence();
    }
    __syncthreads();
    if (*(volatile u32 *)&total->roll_call == all_present) return true;
    total->timed_out = 1;
    return false;
}

// What `grid.sync()` calls.
INLINE void grid_sync(Total *, u64) { __ockl_grid_sync(); }
#endif

extern __attribute__((shared)) u64 scratch[];

INLINE u64 add_up(quad q) { return (u64)q.x + q.y + q.z + q.w; }

// The block size is a power of two.
INLINE u64 block_sum(u64 own) {
    __syncthreads();
    scratch[thread_index()] = own;
    for (u32 half = block_size() / 2; half > 0; half /= 2) {
        __syncthreads();
        if (thread_index() < half) scratch[thread_index()] += scratch[thread_index() + half];
    }
    __syncthreads();
    return scratch[0];
}

KERNEL grid_sum(const u32 *values, u64 count, volatile u64 *partial_sums, Total *total, u64 limit) {
    if (!can_sync(total, limit)) return;

    // Four 16-byte loads in flight for each thread are what it takes to keep the memory busy.
    const quad *quads = (const quad *)values;
    const u64 stride = grid_size(), quad_count = count / 4;
    u64 own = 0, i = first_element();
    for (; i + 3 * stride < quad_count; i += 4 * stride) {
        quad a = quads[i], b = quads[i + stride], c = quads[i + 2 * stride], d = quads[i + 3 * stride];
        own += add_up(a) + add_up(b) + add_up(c) + add_up(d);
    }
    for (; i < quad_count; i += stride) own += add_up(quads[i]);
    if (first_element() < count % 4) own += values[quad_count * 4 + first_element()];
    own = block_sum(own);

    if (thread_index() == 0) partial_sums[block_index()] = own;
    grid_sync(total, limit);

    if (block_index() != 0) return;
    own = 0;
    for (u32 block = thread_index(); block < block_count(); block += block_size()) own += partial_sums[block];
    own = block_sum(own);
    if (thread_index() == 0) total->sum = own;
}
