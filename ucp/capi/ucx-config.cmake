# What find_package(ucx) gives: rucx, under the names of UCX's targets and variables.
get_filename_component(UCX_LIBRARIES "${CMAKE_CURRENT_LIST_DIR}/../.." ABSOLUTE)
get_filename_component(UCX_INCLUDE_DIRS "${UCX_LIBRARIES}/../include" ABSOLUTE)

foreach(rucx_library ucp ucs uct)
  if(NOT TARGET ucx::${rucx_library})
    add_library(ucx::${rucx_library} SHARED IMPORTED)
    set_property(TARGET ucx::${rucx_library} PROPERTY IMPORTED_LOCATION "${UCX_LIBRARIES}/lib${rucx_library}.so")
    set_property(TARGET ucx::${rucx_library} PROPERTY INTERFACE_INCLUDE_DIRECTORIES "${UCX_INCLUDE_DIRS}")
  endif()
endforeach()
