/* Small macros.
 * Part of rucx, and generated from its Rust definitions: do not edit. */

#ifndef UCS_COMPILER_DEF_H
#define UCS_COMPILER_DEF_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A word with bit `n` set, and one with the `n` bits below it set. */
#define UCS_BIT(n) (1ul << (n))
#define UCS_MASK(n) ((n) < 64 ? UCS_BIT((n) % 64) - 1 : ~0ul)

/* Brackets for declarations that have C linkage. */
#ifdef __cplusplus
#define BEGIN_C_DECLS extern "C" {
#define END_C_DECLS }
#else
#define BEGIN_C_DECLS
#define END_C_DECLS
#endif

/* An address that lies `offset` bytes on, and the bytes between two addresses. */
#define UCS_PTR_BYTE_OFFSET(pointer, offset) ((void *)((uintptr_t)(pointer) + (uintptr_t)(offset)))
#define UCS_PTR_BYTE_DIFF(from, to) ((ptrdiff_t)((uintptr_t)(to) - (uintptr_t)(from)))

/* The rest is for the headers of an installed UCX, which get this file in place of their own. */
#define UCS_F_ALWAYS_INLINE __attribute__((__always_inline__)) inline
#define UCS_F_MAYBE_UNUSED __attribute__((__unused__))
#define UCS_F_NOINLINE __attribute__((__noinline__))
#define UCS_F_NORETURN __attribute__((__noreturn__))
#define UCS_F_PRINTF(format_at, first_at) __attribute__((__format__(__printf__, format_at, first_at)))
#define UCS_S_PACKED __attribute__((__packed__))
#define UCS_V_ALIGNED(bytes) __attribute__((__aligned__(bytes)))
#define UCS_V_UNUSED __attribute__((__unused__))

#define UCS_ALLOCA_MAX_SIZE 1200
#define UCS_EMPTY_STATEMENT {}
#define UCS_STATIC_ASSERT(claim) (void)sizeof(char[(claim) ? 1 : -1]);
#define UCS_STATIC_INIT __attribute__((__constructor__)) static void UCS_PP_APPEND_UNIQUE_ID(at_load)(void)
#define UCS_STATIC_CLEANUP __attribute__((__destructor__)) static void UCS_PP_APPEND_UNIQUE_ID(at_exit)(void)

#define ucs_likely(claim) __builtin_expect((claim), 1)
#define ucs_unlikely(claim) __builtin_expect((claim), 0)
#define ucs_is_constant(value) __builtin_constant_p(value)
#define ucs_compiler_fence() __atomic_signal_fence(__ATOMIC_SEQ_CST)

#define ucs_typeof(it) __typeof__(it)
#define ucs_field_type(type, field) __typeof__(((type *)NULL)->field)
#define ucs_is_unsigned_type(type) ((type)0 < (type)-1)
#define ucs_offsetof(type, field) offsetof(type, field)
#define ucs_container_of(pointer, type, field) ((type *)UCS_PTR_BYTE_OFFSET(pointer, -offsetof(type, field)))
#define ucs_static_array_size(array) (sizeof(array) / sizeof *(array))
#define ucs_carray_for_each(item, array, count) for ((item) = (array); (item) != (array) + (count); (item)++)

#ifdef __cplusplus
}
#endif

#endif
