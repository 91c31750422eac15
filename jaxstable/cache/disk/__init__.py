"""The disk cache, from which a new process starts without tracing or compiling. All of it is imported at first use.

visit                            looks a missed call up, and stores its entry
keys, encoding                   a call as a digest that is equal in every process
definitions, trusted             the parts of that which no guard checks
machine, packages                what is around the call
sets, witness, writes            what else could differ in another process, so that an entry must not be stored
entries, pickling, lines         an entry as bytes, which refer to today's objects and line numbers
shelf, prefetch                  the executables of one program, and loading one ahead of need
records, folder                  the files
"""
