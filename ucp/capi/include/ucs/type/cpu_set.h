/* Sets of CPUs.
 * Part of rucx, and generated from its Rust definitions: do not edit. */

#ifndef UCS_TYPE_CPU_SET_H
#define UCS_TYPE_CPU_SET_H

#include <string.h>

#ifdef __cplusplus
extern "C" {
#endif

/* How many CPUs a set can name. */
#define UCS_CPU_SETSIZE 1024

/* One word of a set. */
typedef unsigned long ucs_cpu_mask_t;

/* One bit for each CPU. */
typedef struct ucs_cpu_set {
    ucs_cpu_mask_t ucs_bits[UCS_CPU_SETSIZE / 64];
} ucs_cpu_set_t;

/* Adds a CPU to the set or takes it out. One that no set can name is ignored. */
static inline void rucx_cpu_put(size_t cpu, ucs_cpu_set_t *set, int member)
{
    if (cpu < UCS_CPU_SETSIZE) {
        ucs_cpu_mask_t *word = &set->ucs_bits[cpu / 64], bit = 1ul << cpu % 64;
        *word = member ? *word | bit : *word & ~bit;
    }
}

/* Whether the set holds this CPU. */
static inline int ucs_cpu_is_set(int cpu, const ucs_cpu_set_t *set)
{
    return cpu >= 0 && cpu < UCS_CPU_SETSIZE && (set->ucs_bits[cpu / 64] >> cpu % 64 & 1);
}

#define UCS_CPU_ZERO(set) ((void)memset((set), 0, sizeof(ucs_cpu_set_t)))
#define UCS_CPU_SET(cpu, set) rucx_cpu_put((cpu), (set), 1)
#define UCS_CPU_CLR(cpu, set) rucx_cpu_put((cpu), (set), 0)

#ifdef __cplusplus
}
#endif

#endif
