package ai.rapids.cudf;

/** Lets JUCX's tests compile without cuDF. They call it only for buffers on a GPU. */
public class Cuda {
    public static void setDevice(int device) {
        throw new UnsupportedOperationException("cuDF is not installed");
    }

    public static void deviceSynchronize() {
        throw new UnsupportedOperationException("cuDF is not installed");
    }
}
