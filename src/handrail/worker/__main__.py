import sys

from handrail.worker.loop import main

if __name__ == "__main__":
    # The argument is removed so that a parser in the user's code finds none.
    descriptor = int(sys.argv[1])
    sys.argv[:] = [""]
    main(descriptor)
