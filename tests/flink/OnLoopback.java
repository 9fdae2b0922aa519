import java.lang.reflect.Field;
import java.net.InetAddress;
import java.util.Arrays;
import org.apache.beam.runners.flink.FlinkJobServerDriver;
import org.apache.flink.configuration.GlobalConfiguration;
import org.apache.flink.runtime.clusterframework.TaskExecutorProcessUtils;
import org.apache.flink.runtime.entrypoint.StandaloneSessionClusterEntrypoint;
import org.apache.flink.runtime.taskexecutor.TaskManagerRunner;
import org.apache.flink.runtime.util.config.memory.ProcessMemoryUtils;

/** Starts the process that the first argument names, so that it listens on loopback only. */
public class OnLoopback {
  public static void main(String[] all) throws Exception {
    listenOnLoopbackOnly();
    String[] arguments = Arrays.copyOfRange(all, 1, all.length);
    switch (all[0]) {
      // Its own main method needs the Google Cloud jars that pom.xml omits.
      case "job-server" -> FlinkJobServerDriver.fromParams(arguments).run();
      case "job-manager" -> StandaloneSessionClusterEntrypoint.main(arguments);
      case "task-manager" -> TaskManagerRunner.main(arguments);
      case "memory" -> printMemory(arguments[0]);
      default -> throw new IllegalArgumentException(all[0]);
    }
  }

  /** Prints a task manager's flags for Java, then those for Flink, as Flink's scripts get them. */
  private static void printMemory(String folder) {
    var configuration = GlobalConfiguration.loadConfiguration(folder);
    var sizes = TaskExecutorProcessUtils.processSpecFromConfig(configuration);
    System.out.println(ProcessMemoryUtils.generateJvmParametersStr(sizes));
    System.out.println(TaskExecutorProcessUtils.generateDynamicConfigsStr(sizes));
  }

  /** Beam's gRPC servers bind "any address" whatever they are told, so that is redefined. */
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
