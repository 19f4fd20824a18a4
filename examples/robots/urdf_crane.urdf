<?xml version="1.0"?>
<!-- A tower crane. The jib slews, the trolley runs along it, and the load swings both ways. -->
<robot name="crane">
  <link name="ground"/>
  <link name="jib">
    <inertial>
      <origin xyz="0.4 0 0"/>
      <mass value="6"/>
      <inertia ixx="0.05" ixy="0" ixz="0" iyy="2.1" iyz="0" izz="2.1"/>
    </inertial>
  </link>
  <link name="jib_tip"/>
  <link name="trolley">
    <inertial>
      <mass value="1.5"/>
      <inertia ixx="0.01" ixy="0" ixz="0" iyy="0.01" iyz="0" izz="0.01"/>
    </inertial>
  </link>
  <link name="gimbal"/>
  <link name="load">
    <inertial>
      <origin xyz="0 0 -1.2"/>
      <mass value="2"/>
      <inertia ixx="0.02" ixy="0" ixz="0" iyy="0.02" iyz="0" izz="0.02"/>
    </inertial>
  </link>

  <joint name="slew" type="continuous">
    <parent link="ground"/>
    <child link="jib"/>
    <origin xyz="0 0 2"/>
    <axis xyz="0 0 1"/>
    <limit effort="15" velocity="2"/>
    <dynamics damping="0.5"/>
  </joint>
  <joint name="jib_end" type="fixed">
    <parent link="jib"/>
    <child link="jib_tip"/>
    <origin xyz="2 0 0"/>
  </joint>
  <joint name="reach" type="prismatic">
    <parent link="jib"/>
    <child link="trolley"/>
    <axis xyz="1 0 0"/>
    <limit lower="0.3" upper="1.9" effort="10" velocity="1"/>
    <dynamics damping="0.8"/>
  </joint>
  <joint name="swing" type="revolute">
    <parent link="trolley"/>
    <child link="gimbal"/>
    <axis xyz="0 1 0"/>
    <limit lower="-0.3" upper="0.3" effort="0" velocity="5"/>
  </joint>
  <joint name="sway" type="revolute">
    <parent link="gimbal"/>
    <child link="load"/>
    <axis xyz="1 0 0"/>
    <limit lower="-0.3" upper="0.3" effort="0" velocity="5"/>
  </joint>
</robot>
