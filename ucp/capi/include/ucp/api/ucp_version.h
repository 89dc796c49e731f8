/* The version of the API.
 * Part of rucx, and generated from its Rust definitions: do not edit. */

#ifndef UCP_VERSION_H_
#define UCP_VERSION_H_

#ifdef __cplusplus
extern "C" {
#endif

/* The major version. */
#define UCP_API_MAJOR 1

/* The minor version. */
#define UCP_API_MINOR 22

/* Where `UCP_VERSION` puts the major version. */
#define UCP_VERSION_MAJOR_SHIFT 24

/* Where `UCP_VERSION` puts the minor version. */
#define UCP_VERSION_MINOR_SHIFT 16

/* A version as one number that `#if` can compare, and this API's. */
#define UCP_VERSION(major, minor) ((major) << UCP_VERSION_MAJOR_SHIFT | (minor) << UCP_VERSION_MINOR_SHIFT)
#define UCP_API_VERSION UCP_VERSION(UCP_API_MAJOR, UCP_API_MINOR)

#ifdef __cplusplus
}
#endif

#endif
