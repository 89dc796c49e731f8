/* Reporting unmapped memory.
 * Part of rucx, and generated from its Rust definitions: do not edit. */

#ifndef UCM_H_
#define UCM_H_

#include <stddef.h>
#include <ucs/type/status.h>

#ifdef __cplusplus
extern "C" {
#endif

/* What happened to some memory. */
typedef enum ucm_event_type {
    UCM_EVENT_MMAP = 1 << 0,
    UCM_EVENT_MUNMAP = 1 << 1,
    UCM_EVENT_MREMAP = 1 << 2,
    UCM_EVENT_SHMAT = 1 << 3,
    UCM_EVENT_SHMDT = 1 << 4,
    UCM_EVENT_SBRK = 1 << 5,
    UCM_EVENT_MADVISE = 1 << 6,
    UCM_EVENT_BRK = 1 << 7,
    UCM_EVENT_VM_MAPPED = 1 << 16,
    UCM_EVENT_VM_UNMAPPED = 1 << 17,
    UCM_EVENT_MEM_TYPE_ALLOC = 1 << 20,
    UCM_EVENT_MEM_TYPE_FREE = 1 << 21,
    UCM_EVENT_FLAG_NO_INSTALL = 1 << 24,
    UCM_EVENT_FLAG_EXISTING_ALLOC = 1 << 25,
    UCM_EVENT_NONE = 0
} ucm_event_type_t;

/* Reports that a range is being unmapped. It neither allocates nor blocks, so a `munmap` hook may call it. */
void ucm_vm_munmap(void *address, size_t length);

/* Reports that a range was mapped, which the cache has no need to know. */
void ucm_vm_mmap(void *address, size_t length);

/* Says that the caller will report these events. The cache goes on watching all the same. */
void ucm_set_external_event(int events);

/* Says that the caller will no longer report these events. */
void ucm_unset_external_event(int events);

/* Answers `UCS_OK`: the cache stays right when memory is unmapped, with no hooks. */
ucs_status_t ucm_test_events(int events);

/* Answers `UCS_OK`: the caller's hooks are taken at its word. */
ucs_status_t ucm_test_external_events(int events);

#ifdef __cplusplus
}
#endif

#endif
