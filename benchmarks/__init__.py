"""Speed against peers. Run each as a module from the checkout's root, on a quiet machine."""
