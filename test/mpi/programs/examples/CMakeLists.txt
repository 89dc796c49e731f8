# Builds UCX's examples of the UCP API, from the folder EXAMPLES, against the UCX that CMake finds.
cmake_minimum_required(VERSION 3.19)
project(examples C)

find_package(ucx 1.23 QUIET NO_DEFAULT_PATH PATHS ${CMAKE_PREFIX_PATH})
if(ucx_FOUND)
  message(FATAL_ERROR "${ucx_VERSION} was taken for 1.23")
endif()
find_package(ucx 1.13...<2 REQUIRED)

foreach(name ucp_hello_world ucp_client_server)
  add_executable(${name} ${EXAMPLES}/${name}.c)
  target_compile_options(${name} PRIVATE -Werror=implicit-function-declaration)
  target_link_libraries(${name} ucx::ucp ucx::ucs)
endforeach()
