/* Thread modes.
 * Part of rucx, and generated from its Rust definitions: do not edit. */

#ifndef UCS_TYPE_THREAD_MODE_H
#define UCS_TYPE_THREAD_MODE_H

#ifdef __cplusplus
extern "C" {
#endif

/* Who may call into a worker. */
typedef enum ucs_thread_mode {
    /* One thread. */
    UCS_THREAD_MODE_SINGLE = 0,
    /* Any thread, one at a time. */
    UCS_THREAD_MODE_SERIALIZED = 1,
    /* Any threads at once. */
    UCS_THREAD_MODE_MULTI = 2,
    UCS_THREAD_MODE_LAST = 3
} ucs_thread_mode_t;

/* Each mode's name. */
extern const char *ucs_thread_mode_names[];

#ifdef __cplusplus
}
#endif

#endif
