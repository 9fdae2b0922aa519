import java.lang.reflect.Field;
import java.net.InetAddress;
import org.apache.beam.runners.flink.FlinkJobServerDriver;

/** Beam's job server, whose own main method needs the Google Cloud jars that pom.xml omits. */
public class JobServer {
  public static void main(String[] arguments) throws ReflectiveOperationException {
    listenOnLoopbackOnly();
    FlinkJobServerDriver.fromParams(arguments).run();
  }

  /** Beam's gRPC servers bind "any address" whatever --job-host says, so that is redefined. */
  private static void listenOnLoopbackOnly() throws ReflectiveOperationException {
    Object addresses = field(InetAddress.class, "impl").get(null);
    field(addresses.getClass(), "anyLocalAddress").set(addresses, InetAddress.getLoopbackAddress());
  }

  private static Field field(Class<?> owner, String name) throws NoSuchFieldException {
    Field field = owner.getDeclaredField(name);
    field.setAccessible(true);
    return field;
  }
}
