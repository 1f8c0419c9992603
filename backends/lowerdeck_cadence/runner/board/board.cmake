set(board "${CMAKE_CURRENT_LIST_DIR}")
if(FOR_QEMU)
  target_sources(firmware PRIVATE "${board}/startup.c" "${board}/soft_float.c"
                                  "${board}/soft_integer.c" "${board}/stream.c")
  target_link_options(firmware PRIVATE -nostartfiles "-T${board}/link.ld")
else()
  # Another toolchain brings its own startup code, arithmetic and standard streams.
  target_sources(firmware PRIVATE "${board}/native.c")
endif()
