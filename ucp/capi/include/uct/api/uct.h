/* Listing transports and devices, which is all of the UCT API that rucx offers.
 * Part of rucx, and generated from its Rust definitions: do not edit. */

#ifndef UCT_H_
#define UCT_H_

#include <ucs/memory/memory_type.h>
#include <ucs/type/status.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The room for each kind of name, its final zero included. */
#define UCT_COMPONENT_NAME_MAX 16

#define UCT_MD_NAME_MAX 16

#define UCT_TL_NAME_MAX 10

#define UCT_DEVICE_NAME_MAX 32

/* A family of memory domains. */
typedef struct uct_component *uct_component_h;

/* Settings for a memory domain. */
typedef struct uct_md_config uct_md_config_t;

/* An open memory domain. */
typedef struct uct_md *uct_md_h;

/* The fields of `uct_component_attr_t`. */
enum uct_component_attr_field {
    UCT_COMPONENT_ATTR_FIELD_NAME = 1 << 0,
    UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT = 1 << 1,
    UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES = 1 << 2,
    UCT_COMPONENT_ATTR_FIELD_FLAGS = 1 << 3
};

/* What a device reaches. */
typedef enum uct_device_type {
    /* Other hosts. */
    UCT_DEVICE_TYPE_NET = 0,
    /* Other processes of this host. */
    UCT_DEVICE_TYPE_SHM = 1,
    /* An accelerator's memory. */
    UCT_DEVICE_TYPE_ACC = 2,
    /* The worker itself. */
    UCT_DEVICE_TYPE_SELF = 3,
    UCT_DEVICE_TYPE_LAST = 4
} uct_device_type_t;

/* A memory domain that can be opened. */
typedef struct uct_md_resource_desc {
    char md_name[UCT_MD_NAME_MAX];
} uct_md_resource_desc_t;

/* What `uct_component_query` fills in. */
typedef struct uct_component_attr {
    uint64_t field_mask;
    char name[UCT_COMPONENT_NAME_MAX];
    unsigned md_resource_count;
    /* The caller's array, with room for `md_resource_count`. */
    uct_md_resource_desc_t *md_resources;
    uint64_t flags;
} uct_component_attr_t;

/* A transport on a device. */
typedef struct uct_tl_resource_desc {
    char tl_name[UCT_TL_NAME_MAX];
    char dev_name[UCT_DEVICE_NAME_MAX];
    uct_device_type_t dev_type;
    ucs_sys_device_t sys_device;
} uct_tl_resource_desc_t;

/* Lists the one component. */
ucs_status_t uct_query_components(uct_component_h **components_p, unsigned *num_components_p);

/* Frees a list from `uct_query_components`. */
void uct_release_component_list(uct_component_h *components);

/* Gives the component's name and its memory domain. It has no flags. */
ucs_status_t uct_component_query(uct_component_h component, uct_component_attr_t *attr);

/* Gives settings for `uct_md_open`. They hold nothing, so the prefix and the file are not read. */
ucs_status_t uct_md_config_read(
        uct_component_h component,
        const char *env_prefix,
        const char *filename,
        uct_md_config_t **config_p);

/* Takes back settings from `uct_md_config_read`. */
void uct_config_release(void *config);

/* Opens the memory domain, for `uct_md_query_tl_resources` only. */
ucs_status_t uct_md_open(
        uct_component_h component,
        const char *md_name,
        const uct_md_config_t *config,
        uct_md_h *md_p);

/* Closes a memory domain. */
void uct_md_close(uct_md_h md);

/* Lists each transport and device that a context would use, so `UCX_TLS` and `UCX_NET_DEVICES` narrow it. */
ucs_status_t uct_md_query_tl_resources(
        uct_md_h md,
        uct_tl_resource_desc_t **resources_p,
        unsigned *num_resources_p);

/* Frees a list from `uct_md_query_tl_resources`. */
void uct_release_tl_resource_list(uct_tl_resource_desc_t *resources);

#ifdef __cplusplus
}
#endif

#endif
